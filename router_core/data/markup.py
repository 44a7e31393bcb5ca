"""Find tags in a text, except where it shows them as code."""

import re
from collections.abc import Iterator

_CODE = r"```.*?```|~~~.*?~~~|`[^`\n]+`|(?<=\n\n)(?:(?: {4}|\t)[^\n]*\n?)+"


def outside_code(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """The matches that start outside Markdown's code blocks and backticks."""
    matches = re.finditer(f"{pattern}|(?P<code>{_CODE})", text, re.DOTALL)
    return (match for match in matches if match["code"] is None)
