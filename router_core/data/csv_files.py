"""Read rows from CSV and TSV files."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any, Literal

from router_core.data.rows import (
    HEADER_SEARCH,
    MAX_CHARACTERS,
    TOO_LONG,
    IsHeader,
    Row,
    bounded_lines,
    find_header,
    grid_rows,
    likely_header,
    titles,
)
from router_core.data.unpacking import Allowance
from router_core.errors import InputError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)


def csv_rows(
    text: IO[str], is_header: IsHeader, delimiter: str | None, quoted: bool | None, allowance: Allowance
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    lines = bounded_lines(text)
    top = _first_lines(lines)
    if top and (hint := _EXCEL_HINT.fullmatch(top[0])):
        delimiter, top[0] = delimiter or hint[1], "\n"
    if not any(map(str.strip, top)):
        return

    def reader(source: Iterable[str], line: str, sep: str, strict: bool = False) -> Any:
        # Detect a space after every delimiter, as in "a, b, c".
        spaced = line.count(f"{sep} ") == line.count(sep) > 0 and not line.startswith(" ")
        quoting: Literal[0, 3] = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
        return csv.reader(source, delimiter=sep, skipinitialspace=spaced, quoting=quoting, strict=strict)

    def consistency(sep: str) -> int:
        """The largest number of rows that have the same cell count with this delimiter."""
        return max(Counter(len(row) for row in reader(top, "", sep) if len(row) > 1).values(), default=0)

    seps = sorted(delimiter or _DELIMITERS, key=consistency, reverse=True)
    grids = {sep: [next(reader([line], line, sep)) for line in top] for sep in seps}
    start, sep = likely_header(grids[seps[0]]), seps[0]
    for other in reversed(seps):
        found = find_header(grids[other], is_header)
        # Below the first line, a wrong delimiter can find column names inside a sentence, so it must also
        # split the rows consistently.
        if found == 0 or (found and 2 * consistency(other) >= consistency(seps[0])):
            start, sep = found, other
    yield from titles((f"line {n + 1}", top[n].split(sep)) for n in range(start))
    records = _records(
        partial(reader, line=top[start], sep=sep, strict=True), chain(top[start:], lines), start
    )
    for row in grid_rows(records):
        allowance.spend(items=len(row.values))  # a short line is filled up to the header's width
        # Spreadsheets quote the cells of a TSV file, but most other programs write quotes as plain text.
        if sep == "\t" and quoted is None and any(c and sep in c and "\n" in c for c in row.values.values()):
            raise InputError(
                f"{row.place} opens a quote that seems to include the following rows. Set `quoted` to false "
                "if quotes are plain text in this file, or to true if the quoted text is one cell."
            )
        yield row


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Read the lines that may contain the header. Stops early, to stay within csv's size limit per cell."""
    top: list[str] = []
    for line in islice(lines, HEADER_SEARCH):
        top.append(line)
        if sum(map(len, top)) > MAX_CHARACTERS:
            break
    return top


def _records(
    new_reader: Callable[[Iterable[str]], Any], lines: Iterator[str], skipped: int
) -> Iterator[tuple[str, list[str] | InputError]]:
    """A stray quote costs one row if that row ends with its line. Otherwise no later row can be trusted."""
    last: deque[str] = deque(maxlen=1)
    reader = new_reader(line for line in lines if not last.append(line))  # type: ignore[func-returns-value]
    while True:
        start = reader.line_num + 1
        place = f"line {skipped + start}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            too_long = f" or {TOO_LONG}" if "field limit" in str(error) else "."
            fault = f"has a stray or unclosed quote{too_long} Write a quote inside a quoted cell twice."
            if reader.dialect.delimiter == "\t" or not last[0].rstrip().endswith('"'):
                fault += " If no cell of this file is in quotes, set `quoted` to false."
            if reader.line_num > start or last[0].count('"') % 2:
                raise InputError(f"{place} {fault}") from None
            yield place, InputError(f"it {fault}")
