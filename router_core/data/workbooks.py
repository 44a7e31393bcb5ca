"""Rows from an Excel workbook, with each cell as the text that it shows."""

import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import chain, islice
from typing import IO, Any
from zipfile import ZipFile

from router_core.data.grids import HEADER_SEARCH, find_header, grid_rows, titles
from router_core.data.rows import IsHeader, NoSample, Row
from router_core.errors import InputError, suggest

MAX_UNPACKED = 500_000_000  # bytes; a workbook's texts are held in memory at once
_PLAIN_NUMBER = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def workbook_sheets(file: IO[bytes], is_header: IsHeader, only: str | None) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    try:
        with ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
                raise InputError(
                    f"it unpacks to more than the limit of {MAX_UNPACKED:,} bytes. Save it as CSV."
                )
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
            sheets = {
                sheet.title: sheet for sheet in load_workbook(file, read_only=True, data_only=True).worksheets
            }
            if only is None:
                return _with_data(
                    {name: list(_rows(sheet, is_header)) for name, sheet in sheets.items()}, is_header
                )
            if only not in sheets:
                raise InputError(f"it has no sheet {only!r}. {suggest(only, sheets)}")
            return {only: list(_rows(sheets[only], is_header))}
    except InputError:
        raise
    except Exception as error:  # the archive, the XML parser and openpyxl each have their own
        raise InputError(f"not an .xlsx workbook ({error}). Save it as one, without a password.") from None


def _with_data(sheets: dict[str, list[Row]], is_header: IsHeader) -> dict[str, list[Row]]:
    """Beside a sheet of samples, one of notes is skipped."""
    data = {
        name
        for name, rows in sheets.items()
        if any(is_header(list(row.values)) for row in rows[:HEADER_SEARCH])
    }
    notes = [Row("all rows", fault=NoSample("the sheet has no header with the wanted columns."))]
    return {name: rows if name in data or not data else notes for name, rows in sheets.items() if rows}


def _rows(sheet: Any, is_header: IsHeader) -> Iterator[Row]:
    sheet.reset_dimensions()  # many programs write wrong ones
    lines = ((f"row {number}", [*map(_shown, cells)]) for number, cells in enumerate(sheet.iter_rows(), 1))
    if top := list(islice(lines, HEADER_SEARCH)):
        start = find_header([cells for _, cells in top], is_header)
        yield from titles(top[:start])
        width = len(top[start][1])
        yield from grid_rows((place, cells[:width]) for place, cells in chain(top[start:], lines))


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)  # as for a CR
        case bool():
            return str(value).upper()
        case int() | float() if form := _PLAIN_NUMBER.fullmatch(cell.number_format):
            thousands, digits, decimals, percent = form.groups("")
            width = len(digits) + (len(decimals) + 1 if decimals else 0) + len(percent) + (value < 0)
            return f"{value:0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}}"
        case float():
            return f"{value:.15g}"  # the digits that Excel keeps
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)
