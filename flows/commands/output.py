"""Rows on stdout, as a table, CSV or JSON."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from router_core.errors import InputError

Rows = Sequence[Sequence[Any]]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")


def printable(text: str) -> str:
    """With escapes in place of the characters that a terminal would take as commands."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(columns: Sequence[str], rows: Rows, title: str | None = None) -> None:
    """Users' text is escaped, so it cannot act as markup or as a terminal command."""

    def cell(value: Any) -> Text:
        text = f"{value:.6g}" if isinstance(value, float) else _flat(value)
        return Text(printable(text))

    table = Table(title=title, title_justify="left")
    for column in columns:
        table.add_column(cell(column), overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_csv(columns: Sequence[str], rows: Rows) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any) -> str:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else _flat(value)

    csv.writer(sys.stdout).writerows(map(cell, row) for row in [columns, *rows])


def print_json(columns: Sequence[str], rows: Rows) -> None:
    """An array with one object per row."""
    if len(set(columns)) < len(columns):
        raise InputError(f"JSON needs distinct column names, not {list(columns)}. Rename them with AS.")
    print(json_text([dict(zip(columns, row, strict=True)) for row in rows]))


PRINTERS: dict[str, Callable[[Sequence[str], Rows], None]] = {
    "table": print_table,
    "csv": print_csv,
    "json": print_json,
}


def print_records(format: str, records: Sequence[dict[str, Any]]) -> None:
    PRINTERS[format](list(records[0]), [list(record.values()) for record in records])


def json_text(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):  # DuckDB's sums and literals
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flat(value: Any) -> str:
    return "" if value is None else json_text(value) if isinstance(value, list | dict | bool) else str(value)
