"""Rows from CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, Literal

from router_core.data.grids import HEADER_SEARCH, find_header, grid_rows, titles
from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, IsHeader, Row, bounded_lines
from router_core.errors import InputError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


def csv_rows(text: IO[str], is_header: IsHeader, delimiter: str | None, quoted: bool | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = bounded_lines(text)
    top = list(islice(lines, HEADER_SEARCH))
    if top and (hint := _EXCEL_HINT.fullmatch(top[0])):
        delimiter, top[0] = delimiter or hint[1], "\n"
    if not top:
        return

    def reader(source: Iterable[str], line: str, mark: str, strict: bool = False) -> Any:
        spaced = line.count(f"{mark} ") == line.count(mark) > 0 and not line.startswith(
            " "
        )  # as in "a, b, c"
        quoting: Literal[0, 3] = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
        return csv.reader(source, delimiter=mark, skipinitialspace=spaced, quoting=quoting, strict=strict)

    tried = [(number, mark) for number in range(len(top)) for mark in delimiter or _DELIMITERS]
    cells = [next(reader([top[number]], top[number], mark)) for number, mark in tried]
    start, mark = tried[find_header(cells, is_header)]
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
