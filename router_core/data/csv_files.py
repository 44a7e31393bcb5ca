"""Rows from CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, Literal

from router_core.data.grids import HEADER_SEARCH, find_header, grid_rows, likely_header, titles
from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, IsHeader, Row, bounded_lines
from router_core.errors import InputError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


def csv_rows(text: IO[str], is_header: IsHeader, delimiter: str | None, quoted: bool | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    lines = bounded_lines(text)
    top = _top(lines)
    if top and (hint := _EXCEL_HINT.fullmatch(top[0])):
        delimiter, top[0] = delimiter or hint[1], "\n"
    if not any(map(str.strip, top)):
        return

    def reader(source: Iterable[str], line: str, mark: str, strict: bool = False) -> Any:
        # As in "a, b, c".
        spaced = line.count(f"{mark} ") == line.count(mark) > 0 and not line.startswith(" ")
        quoting: Literal[0, 3] = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
        return csv.reader(source, delimiter=mark, skipinitialspace=spaced, quoting=quoting, strict=strict)

    def evenness(mark: str) -> int:
        """How many rows have the same number of cells under it."""
        return max(Counter(len(row) for row in reader(top, "", mark) if len(row) > 1).values(), default=0)

    marks = sorted(delimiter or _DELIMITERS, key=evenness, reverse=True)
    grids = {mark: [next(reader([line], line, mark)) for line in top] for mark in marks}
    start, mark = likely_header(grids[marks[0]]), marks[0]
    for other in reversed(marks):
        found = find_header(grids[other], is_header)
        # Further down, an uneven delimiter can find a header's names inside a sentence.
        if found == 0 or (found and 2 * evenness(other) >= evenness(marks[0])):
            start, mark = found, other
    yield from titles((f"line {n + 1}", top[n].split(mark)) for n in range(start))
    for row in grid_rows(_records(reader(chain(top[start:], lines), top[start], mark, strict=True), start)):
        # Spreadsheets quote a TSV file's cells; most other programs write a quote as plain text.
        if (
            mark == "\t"
            and quoted is None
            and any(c and mark in c and "\n" in c for c in row.values.values())
        ):
            raise InputError(
                f"{row.place} opens a quote that takes in what look like further rows. "
                "Set `quoted` to false if quotes are plain text in this file, or to true if it is one cell."
            )
        yield row


def _top(lines: Iterator[str]) -> list[str]:
    """The lines that may hold the header; no more than csv takes for one cell."""
    top: list[str] = []
    for line in islice(lines, HEADER_SEARCH):
        top.append(line)
        if sum(map(len, top)) > MAX_CHARACTERS:
            break
    return top


def _records(reader: Any, skipped: int) -> Iterator[tuple[str, list[str]]]:
    place = f"line {skipped + 1}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        too_long = f" or {TOO_LONG}" if "field limit" in str(error) else f" ({error})."
        raise InputError(
            f"{place} has a stray or unclosed quote{too_long} "
            "If quotes are plain text in this file, set `quoted` to false."
        ) from None
