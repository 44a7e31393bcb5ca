"""Read rows from an Excel workbook. Each cell becomes the text that Excel displays."""

import re
import warnings
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import IO, Any
from zipfile import ZipFile

from router_core.data.rows import (
    HEADER_SEARCH,
    IsHeader,
    NoSample,
    Row,
    find_header,
    grid_rows,
    likely_header,
    titles,
)
from router_core.errors import InputError, error_context, suggest

MAX_UNPACKED = 500_000_000  # bytes; all of a workbook's strings are held in memory at once
_SIMPLE_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def workbook_sheets(file: IO[bytes], is_header: IsHeader, only: str | None) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    try:
        with ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
                raise InputError(
                    f"it unpacks to more than the limit of {MAX_UNPACKED:,} bytes. Save it as CSV."
                )
        # Openpyxl warns about styles and extensions, which contain no text.
        with warnings.catch_warnings(action="ignore"):
            sheets = {
                sheet.title: sheet for sheet in load_workbook(file, read_only=True, data_only=True).worksheets
            }
            if only is not None and only not in sheets:
                raise InputError(f"it has no sheet {only!r}. {suggest(only, sheets)}")
            return _tables({only: sheets[only]} if only else sheets, is_header, include_hidden=bool(only))
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own exception types
        raise InputError(f"not an .xlsx workbook ({error}). Save it as .xlsx, without a password.") from None


def _tables(sheets: dict[str, Any], is_header: IsHeader, include_hidden: bool) -> dict[str, list[Row]]:
    """Read each sheet that has a header. If any sheet has one, the others (such as notes) are skipped."""
    grids = {name: grid for name, sheet in sheets.items() if any(map(any, grid := _grid(sheet)))}
    shown = {
        name: grid for name, grid in grids.items() if include_hidden or sheets[name].sheet_state == "visible"
    }
    found = {name: find_header(grid[:HEADER_SEARCH], is_header) for name, grid in shown.items()}
    starts = {name: start for name, start in found.items() if start is not None}
    starts = starts or {name: likely_header(grid) for name, grid in list(shown.items())[:1]}

    skipped = NoSample("the sheet is hidden, or has no header with the wanted columns.")
    tables = {name: [Row("all rows", fault=skipped)] for name in grids}
    for name, start in starts.items():
        lines = [(f"row {number}", cells) for number, cells in enumerate(grids[name], 1)]
        width = max((index + 1 for index, cell in enumerate(lines[start][1]) if cell), default=0)
        with error_context(f"sheet {name}"):
            tables[name] = [
                *titles(lines[:start]),
                *grid_rows((p, cells[:width]) for p, cells in lines[start:]),
            ]
    return tables


def _grid(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # many programs write wrong dimensions
    return [[*map(_displayed_text, cells)] for cells in sheet.iter_rows()]


def _displayed_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            # Excel escapes control characters, such as a carriage return.
            return re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        case bool():
            return str(value).upper()
        case int() | float() if form := _SIMPLE_FORMAT.fullmatch(cell.number_format):
            thousands, digits, decimals, percent = form.groups("")
            width = len(digits) + (len(decimals) + 1 if decimals else 0) + len(percent) + (value < 0)
            with localcontext(rounding=ROUND_HALF_UP):
                shape = f"0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}"
                return format(Decimal(f"{value:.15g}"), shape)
        case float():
            return f"{value:.15g}"  # Excel keeps 15 significant digits
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)
