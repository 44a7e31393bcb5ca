"""The table of file formats. To add one, write a function like `_read_parquet` and a line in `FORMATS`.

The function turns an open binary file into `Row`s, each with its place in the file and its raw values by
column. It never guesses a cell's type, so "007" stays "007", and it passes each row's values through
`rows.within_limits`. Later code finds the question and the answer among the columns. `is_header` is only
for formats whose header may not be the first line.
"""

import io
from collections.abc import Callable
from typing import IO

from pydantic import Field, field_validator

from router_core.data.csv_files import csv_rows
from router_core.data.json_files import json_items, json_lines, unwrapped
from router_core.data.locations import DataFile
from router_core.data.parquet_files import parquet_rows
from router_core.data.rows import IsHeader, Row
from router_core.data.workbooks import workbook_sheets
from router_core.errors import InputError
from router_core.settings import Settings


class Dialect(Settings):
    """How a source's files were saved."""

    encoding: str = "utf-8-sig"
    """The encoding of a text file. The default is UTF-8, with or without a byte-order mark."""
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """The delimiter of a CSV file. Default: the comma, semicolon, tab or bar that its header uses."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. Default: yes, but an ambiguous TSV file is refused."""
    sheet: str | None = None
    """The one sheet of a workbook to read. Default: all."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"unknown text encoding {encoding!r}") from None
        return encoding


# A file's rows by sheet name. A file without sheets has one table, with an empty name.
Tables = dict[str, list[Row]]


def _text(file: IO[bytes], dialect: Dialect) -> IO[str]:
    return io.TextIOWrapper(file, dialect.encoding, newline="")


def _read_jsonl(file: IO[bytes], dialect: Dialect, is_header: IsHeader) -> Tables:
    return {"": list(json_lines(_text(file, dialect)))}


def _read_json(file: IO[bytes], dialect: Dialect, is_header: IsHeader) -> Tables:
    return {"": unwrapped(list(json_items(_text(file, dialect))), is_header)}


def _read_csv(file: IO[bytes], dialect: Dialect, is_header: IsHeader) -> Tables:
    return {"": list(csv_rows(_text(file, dialect), is_header, dialect.delimiter, dialect.quoted))}


def _read_workbook(file: IO[bytes], dialect: Dialect, is_header: IsHeader) -> Tables:
    return workbook_sheets(file, is_header, dialect.sheet)


def _read_parquet(file: IO[bytes], dialect: Dialect, is_header: IsHeader) -> Tables:
    return {"": list(parquet_rows(file))}


FORMATS: dict[str, Callable[[IO[bytes], Dialect, IsHeader], Tables]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet,
}
SUFFIXES = tuple(FORMATS)


def read_tables(source: DataFile, dialect: Dialect, is_header: IsHeader) -> Tables:
    suffix = source.path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"the file's name must end in one of {', '.join(FORMATS)}.")
    with source.open() as file:
        try:
            return FORMATS[suffix](file, dialect, is_header)
        except UnicodeError as error:
            raise InputError(
                f"not {dialect.encoding.removesuffix('-sig')} text ({getattr(error, 'reason', error)}). "
                "Save it as UTF-8, or set `encoding`, such as cp1252 or utf-16."
            ) from None
