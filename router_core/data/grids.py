"""Read rows from a grid of cells. The header does not have to be the first line."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import mode

from router_core.data.rows import IsHeader, NoSample, Row, repeated, within_limits
from router_core.errors import InputError

HEADER_SEARCH = 50  # lines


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


def grid_rows(lines: Iterator[tuple[str, list[str]]]) -> Iterator[Row]:
    """Convert (place, cells) pairs to rows. The first pair is the header."""
    place, cells = next(lines)
    header = [cell.strip() for cell in cells]
    if duplicate := repeated(filter(None, header)):
        raise InputError(f"{place} has the column {duplicate!r} twice. Rename or remove one.")
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    rows = [(place, cells) for place, cells in lines if any(map(str.strip, within_limits(cells, place)))]
    # An extra empty cell on every row is a trailing delimiter. If only some rows have one, a stray delimiter
    # has shifted their cells.
    trailing_delimiter = len(rows) > 1 and all(len(cells) == len(header) + 1 for _, cells in rows)
    for place, cells in rows:
        if [cell.strip() for cell in cells] == header:
            yield Row(place, fault=NoSample("it repeats the header."))
        elif len(cells) > len(header) + trailing_delimiter or any(map(str.strip, cells[named:])):
            count = f"it has {len(cells)} cells, but the header names {named}: {header[:named]}."
            advice = "Name each column, and quote text that contains the delimiter."
            yield Row(place, fault=InputError(f"{count} {advice}"))
        else:
            yield Row(place, dict.fromkeys(header) | dict(zip(header, cells, strict=False)))
