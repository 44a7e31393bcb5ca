"""Users' text in a page."""

import re

# Control characters, overrides of the writing direction, and halves of surrogate pairs
_HIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def visible(text: str) -> str:
    """With escapes such as \\u202e in place of the characters that would vanish or reorder the text."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)
