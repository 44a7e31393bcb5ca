"""The table of file formats. To add one, write a function like `_read_parquet` and a line in `FORMATS`.

The function turns an open binary file into `Row`s, each with its place in the file and its raw values by
column. It never guesses a cell's type, so "007" stays "007", and it passes each row's values through
`rows.within_limits`. Later code finds the question and the answer among the columns. `is_header` is only
for formats whose header may not be the first line. A format that can hold far more than its size also needs a
line in `_MEASURES`, or spends from the `Allowance` as it reads.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

from pydantic import Field, PositiveInt, field_validator

from router_core.data.csv_files import csv_rows
from router_core.data.json_files import json_items, json_lines, unwrapped
from router_core.data.locations import DataFile
from router_core.data.parquet_files import measure_parquet, parquet_rows
from router_core.data.rows import IsHeader, Row
from router_core.data.unpacking import MAX_UNPACKED_MB, Allowance, check_archives
from router_core.data.workbooks import measure_workbook, workbook_sheets
from router_core.errors import InputError, error_context
from router_core.settings import Settings


class Dialect(Settings):
    """How a source's files were saved."""

    operational = frozenset({"max_unpacked_mb"})

    encoding: str = "utf-8-sig"
    """The encoding of a text file. The default is UTF-8, with or without a byte-order mark."""
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """The delimiter of a CSV file. Default: the comma, semicolon, tab or bar that its header uses."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. Default: yes, but an ambiguous TSV file is refused."""
    sheet: str | None = None
    """The one sheet of a workbook to read. Default: all."""
    max_unpacked_mb: PositiveInt = MAX_UNPACKED_MB
    """How many MB the files may unpack to, all together. 100 times their own size is always allowed."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"unknown text encoding {encoding!r}") from None
        return encoding


# A file's rows by sheet name. A file without sheets has one table, with an empty name.
Tables = Mapping[str, Iterable[Row]]


def _text(file: IO[bytes], dialect: Dialect) -> IO[str]:
    return io.TextIOWrapper(file, dialect.encoding, newline="")


def _read_jsonl(file: IO[bytes], dialect: Dialect, is_header: IsHeader, allowance: Allowance) -> Tables:
    return {"": json_lines(_text(file, dialect))}


def _read_json(file: IO[bytes], dialect: Dialect, is_header: IsHeader, allowance: Allowance) -> Tables:
    return {"": unwrapped(json_items(_text(file, dialect)), is_header)}


def _read_csv(file: IO[bytes], dialect: Dialect, is_header: IsHeader, allowance: Allowance) -> Tables:
    return {"": csv_rows(_text(file, dialect), is_header, dialect.delimiter, dialect.quoted, allowance)}


def _read_workbook(file: IO[bytes], dialect: Dialect, is_header: IsHeader, allowance: Allowance) -> Tables:
    return workbook_sheets(file, is_header, dialect.sheet, allowance)


def _read_parquet(file: IO[bytes], dialect: Dialect, is_header: IsHeader, allowance: Allowance) -> Tables:
    return {"": parquet_rows(file)}


FORMATS: dict[str, Callable[[IO[bytes], Dialect, IsHeader, Allowance], Tables]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".xlsx": _read_workbook,
    ".parquet": _read_parquet,
}
SUFFIXES = tuple(FORMATS)
_MEASURES = {".xlsx": measure_workbook, ".parquet": measure_parquet}


def check_sizes(files: Sequence[DataFile], dialect: Dialect) -> Allowance:
    """Refuse files that unpack to too much, before any is read. Returns what they leave of the limit."""
    allowance = check_archives(files, dialect.max_unpacked_mb)
    for file in files:
        if measure := _MEASURES.get(file.path.suffix.lower()):
            with error_context(file.within), file.open() as content:
                measure(content, allowance)
    return allowance


@contextmanager
def read_tables(
    source: DataFile, dialect: Dialect, is_header: IsHeader, allowance: Allowance
) -> Iterator[Tables]:
    """The rows are read as they are used, so only inside the block."""
    suffix = source.path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"the file's name must end in one of {', '.join(FORMATS)}.")
    with source.open() as file:
        try:
            yield FORMATS[suffix](file, dialect, is_header, allowance)
        except UnicodeError as error:
            raise InputError(
                f"not {dialect.encoding.removesuffix('-sig')} text ({getattr(error, 'reason', error)}). "
                "Save it as UTF-8, or set `encoding`, such as cp1252 or utf-16."
            ) from None
