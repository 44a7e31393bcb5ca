"""Read rows from an Excel workbook. Each cell becomes the text that Excel displays."""

import re
import warnings
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from functools import cache
from math import inf
from typing import IO, Any
from zipfile import ZipFile

from router_core.data.rows import (
    HEADER_SEARCH,
    CellError,
    IsHeader,
    NoSample,
    Row,
    find_header,
    grid_rows,
    likely_header,
    titles,
)
from router_core.data.unpacking import Allowance, measure_parts
from router_core.errors import InputError, error_context, suggest

_LONGEST_FORMAT = 255  # as in Excel

_Grid = dict[int, dict[int, str]]  # a sheet's filled cells, by row and column


def measure_workbook(file: IO[bytes], allowance: Allowance) -> None:
    def elements(name: str, piece: bytes) -> int:
        return piece.count(b"<") - piece.count(b"</")

    with _workbook_errors(), ZipFile(file) as archive:
        measure_parts(archive, archive.infolist(), elements, allowance)


def workbook_sheets(
    file: IO[bytes], is_header: IsHeader, only: str | None, allowance: Allowance
) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    # Openpyxl warns about styles and extensions, which contain no text.
    with _workbook_errors(), warnings.catch_warnings(action="ignore"):
        sheets = {
            sheet.title: sheet for sheet in load_workbook(file, read_only=True, data_only=True).worksheets
        }
        if only is not None and only not in sheets:
            raise InputError(f"it has no sheet {only!r}. {suggest(only, sheets)}")
        grids = {
            name: grid for name in ([only] if only else sheets) if (grid := _grid(sheets[name], allowance))
        }
        shown = [name for name in grids if only or sheets[name].sheet_state == "visible"]
        return _tables(grids, shown, is_header, allowance)


@contextmanager
def _workbook_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own exception types
        raise InputError(f"not an .xlsx workbook ({error}). Save it as .xlsx, without a password.") from None


def _tables(
    grids: dict[str, _Grid], shown: list[str], is_header: IsHeader, allowance: Allowance
) -> dict[str, list[Row]]:
    """Read each sheet that has a header. If any sheet has one, the others (such as notes) are skipped."""

    def texts(name: str, last: float) -> list[list[str]]:
        return [[*cells.values()] for number, cells in grids[name].items() if number <= last]

    found = {name: find_header(texts(name, HEADER_SEARCH), is_header) for name in shown}
    starts = {name: start for name, start in found.items() if start is not None}
    starts = starts or {name: likely_header(texts(name, inf)) for name in shown[:1]}

    skipped = NoSample("the sheet is hidden, or has no header with the wanted columns.")
    tables = {name: [Row("all rows", fault=skipped)] for name in grids}
    for name, start in starts.items():
        lines = [(f"row {number}", cells) for number, cells in grids[name].items()]
        above, table = lines[:start], lines[start:]
        width = max(table[0][1])
        columns = sorted({column for _, cells in table for column in cells if column <= width})
        # A short row is filled up to the header's width.
        allowance.spend(items=max(0, len(columns) * len(table) - sum(len(cells) for _, cells in table)))
        with error_context(f"sheet {name}"):
            tables[name] = [
                *titles((place, [*cells.values()]) for place, cells in above),
                *grid_rows((place, [cells.get(column, "") for column in columns]) for place, cells in table),
            ]
    return tables


def _grid(sheet: Any, allowance: Allowance) -> _Grid:
    """`iter_rows` would build every empty row and cell up to the last one, so this uses its parser."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, last = sheet.parent, 0
    formats = book._date_formats, book._timedelta_formats
    grid: _Grid = {}
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, True, book.epoch, *formats)
        for number, cells in parser.parse():
            allowance.spend(items=max(0, number - last - 1))  # the rows that the file leaves out
            last = max(last, number)
            for cell in cells:
                if text := _displayed_text(ReadOnlyCell(sheet, **cell)):
                    allowance.spend(len(text))  # a text that many cells repeat is stored only once
                    grid.setdefault(number, {})[cell["column"]] = text
    # A cell that is merged downwards belongs to each of its rows. One merged sideways is in its first column.
    filled = sorted(grid)
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if text := grid.get(merged.min_row, {}).get(merged.min_col, ""):
            for number in filled[bisect(filled, merged.min_row) : bisect(filled, merged.max_row)]:
                allowance.spend(len(text), items=1)
                grid[number][merged.min_col] = text
    return {number: dict(sorted(grid[number].items())) for number in filled}


@cache
def _number_formats() -> Any:
    from ssf import SSF

    return SSF(errors="raise", locale_support=False)


def _displayed_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            return CellError(value)
        case str():
            # Excel escapes control characters, such as a carriage return.
            return re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        case bool():
            return str(value).upper()
        case int() | float() if cell.number_format not in ("General", "@"):
            number = value if value % 1 == 0 else value * (1 + 4e-16)  # Excel rounds 1.005 up
            try:
                return _number_formats().format(cell.number_format[:_LONGEST_FORMAT], number).strip()
            except Exception:  # the library raises many types
                return CellError(f"a number in the unknown format {cell.number_format[:40]}")
        case float():
            return f"{value:.15g}"  # Excel keeps 15 significant digits
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)
