"""What the file readers share: the row type, its size limits, and how a grid of cells becomes rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import mode
from typing import IO, Any

from router_core.errors import InputError

MAX_CHARACTERS, MAX_DEPTH = 4_000_000, 64
TOO_LONG = f"is longer than the limit of {MAX_CHARACTERS:,} characters per row. Split it or remove it."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels."

# Tells whether a line's cells contain the required column names.
IsHeader = Callable[[list[str]], bool]

HEADER_SEARCH = 50  # lines
LOOK_AHEAD = 1000  # rows


@dataclass(frozen=True)
class Row:
    place: str
    """The row's position in its file, such as "line 3"."""
    values: dict[str, Any] = field(default_factory=dict)
    fault: InputError | None = None
    """The error that explains why the row has no values."""


class NoSample(InputError):
    """A valid row with nothing to train on, such as a title or an unanswered question. It is skipped."""


class CellError(str):
    """What a workbook's cell shows if its formula has failed, such as #N/A."""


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


def find_header(lines: Sequence[list[str]], is_header: IsHeader) -> int | None:
    """The index of the first line that contains the required column names."""
    names = ([cell.strip() for cell in cells if cell.strip()] for cells in lines)
    return next((index for index, own in enumerate(names) if is_header(own)), None)


def likely_header(lines: Sequence[list[str]]) -> int:
    """Guess the header: the first line that has at least as many filled cells as most lines."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in lines]
    usual = mode([count for count in filled if count > 1] or [max(filled)])
    return next(index for index, count in enumerate(filled) if count >= usual)


def titles(lines: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    for place, cells in lines:
        if any(cell.strip() for cell in cells):
            yield Row(place, fault=NoSample("it stands above the header."))


def grid_rows(lines: Iterator[tuple[str, list[str] | InputError]]) -> Iterator[Row]:
    """Convert (place, cells) pairs to rows. The first pair is the header."""
    place, cells = next(lines)
    if isinstance(cells, InputError):
        raise InputError(f"{place}: {cells}")
    header = [cell.strip() for cell in cells]
    if duplicate := repeated(filter(None, header)):
        raise InputError(f"{place} has the column {duplicate!r} twice. Rename or remove one.")
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    rows = ((p, c) for p, c in lines if isinstance(c, InputError) or any(map(str.strip, within_limits(c, p))))
    first = [*islice(rows, LOOK_AHEAD)]
    widths = [len(cells) for _, cells in first if isinstance(cells, list)]
    # An extra empty cell on every row is a trailing delimiter. If only some rows have one, a stray delimiter
    # has shifted their cells.
    trailing_delimiter = len(widths) > 1 and {*widths} == {len(header) + 1}
    for place, cells in chain(first, rows):
        if isinstance(cells, InputError):
            yield Row(place, fault=cells)
        elif [cell.strip() for cell in cells] == header:
            yield Row(place, fault=NoSample("it repeats the header."))
        elif len(cells) > len(header) + trailing_delimiter or any(map(str.strip, cells[named:])):
            count = f"it has {len(cells)} cells, but the header names {named}: {header[:named]}."
            advice = "Name each column, and quote text that contains the delimiter."
            yield Row(place, fault=InputError(f"{count} {advice}"))
        else:
            yield Row(place, dict.fromkeys(header) | dict(zip(header, cells, strict=False)))
