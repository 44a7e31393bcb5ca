"""Rows from a grid of cells, whose header need not be its first line."""

from collections.abc import Iterable, Iterator, Sequence

from router_core.data.rows import IsHeader, NoSample, Row, repeated, within_limits
from router_core.errors import InputError

HEADER_SEARCH = 50  # lines


def find_header(candidates: Sequence[list[str]], is_header: IsHeader) -> int:
    """The first that names the wanted columns. Failing that the fullest, for an error to quote."""
    names = [[cell.strip() for cell in cells if cell.strip()] for cells in candidates]
    fullest = max(range(len(names)), key=lambda index: len(names[index]))
    return next((index for index, own in enumerate(names) if is_header(own)), fullest)


def titles(lines: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    for place, cells in lines:
        if any(cell.strip() for cell in cells):
            yield Row(place, fault=NoSample("it stands above the header."))


def grid_rows(lines: Iterator[tuple[str, list[str]]]) -> Iterator[Row]:
    """From each line's place and cells, the header first."""
    place, cells = next(lines)
    header = [cell.strip() for cell in cells]
    if twice := repeated(filter(None, header)):
        raise InputError(f"{place} names the column {twice!r} twice.")
    for place, cells in lines:
        stripped = [cell.strip() for cell in within_limits(cells, place)]
        if not any(stripped):
            continue
        if stripped == header:
            yield Row(place, fault=NoSample("it repeats the header."))
        elif len(cells) > len(header):
            count = f"it has {len(cells)} cells, but the header has {len(header)}: {header}."
            advice = "Quote text that contains the delimiter, or set `delimiter`."
            yield Row(place, fault=InputError(f"{count} {advice}"))
        else:
            yield Row(place, dict.fromkeys(header) | dict(zip(header, cells, strict=False)))
