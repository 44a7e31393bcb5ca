"""Markdown for the Prefect UI, in which users' text stays text.

Doubtful words go into code spans. Backslashes would not do: the UI turns an escaped address into a link too.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_LETTERS = r"(?:[A-Za-z0-9]|[^\x00-\x7f])+"  # no markup uses a character outside ASCII
_JOINER = r"(?:[-.,'/+=]|(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))"
_PLAIN_WORD = re.compile(
    rf"""(?!.*[wW]{{3}}\.)[("']*[+-]?{_LETTERS}(?:{_JOINER}{_LETTERS})*[%)"'.,;:?!]*|[=/%]"""
)
_STARTS_LIST = re.compile(r"\d+[.)]|=")
_COMMAND = r"(?<=: )(?:funnel-router|kill|--set) .+"  # ends a line, so that it can be copied from a terminal
_CODE_OR_WORD = re.compile(rf"(?<!\S)`([^`]+)`([.,;:]?)(?!\S)|{_COMMAND}|\S+")


def code(value: str) -> str:
    """One code span, on one line."""
    value = " ".join(value.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", value)), default=0))
    return f"{fence} {value} {fence}" if "`" in value else f"{fence}{value}{fence}"


def text(value: str) -> str:
    """One line without markup. A command, and what is in backticks, is shown as code."""

    def word(match: re.Match[str]) -> str:
        if match[1]:
            return code(match[1]) + match[2]
        starts_list = match.start() == 0 and _STARTS_LIST.fullmatch(match[0])
        if _PLAIN_WORD.fullmatch(match[0]) and not starts_list:
            return match[0]
        # A path is copied without the sentence's punctuation. A command ends with its line.
        copied = (" " not in match[0] and match[0].rstrip(".,;:")) or match[0]
        return code(copied) + match[0][len(copied) :]

    return _CODE_OR_WORD.sub(word, " ".join(value.split()))


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    def line(cells: Sequence[Any]) -> str:
        # A bar ends a cell even inside a code span, so it is escaped outside of them.
        parts = ("" if cell is None else r" \| ".join(map(text, str(cell).split("|"))) for cell in cells)
        return f"| {' | '.join(parts)} |"

    columns = list(rows[0])
    body = (line([row.get(column) for column in columns]) for row in rows)
    return "\n".join([line(columns), "|" + "---|" * len(columns), *body])
