"""Compare the beginnings of sequences."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common beginning of two texts, chats or lists of tokens."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
