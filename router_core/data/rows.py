"""The row type that all file readers return, and the size limits that they all enforce."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from router_core.errors import InputError

MAX_CHARACTERS, MAX_DEPTH = 4_000_000, 64
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters per row. Split it or remove it."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."

# Tells whether a line's cells contain the required column names.
IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class Row:
    place: str
    """The row's position in its file, such as "line 3"."""
    values: dict[str, Any] = field(default_factory=dict)
    fault: InputError | None = None
    """The error that explains why the row has no values."""


class NoSample(InputError):
    """A valid row with nothing to train on, such as a title or an unanswered question. It is skipped."""


def bounded_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"line {number} {TOO_LONG}")
        yield line


def within_limits(value: Any, what: str) -> Any:
    level, characters = [value], 0
    for _ in range(MAX_DEPTH + 1):
        characters += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if characters > MAX_CHARACTERS:
            raise InputError(f"{what} {TOO_LONG}")
        nested = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, list | dict)
        ]
        if not nested:
            return value
        level = [item for items in nested for item in items]
    raise InputError(f"{what} {TOO_DEEP}")


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
