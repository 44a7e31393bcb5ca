"""A file's rows, by its suffix. No reader guesses a type: text stays the text that it is."""

import io

from pydantic import Field, field_validator

from router_core.data.csv_files import csv_rows
from router_core.data.json_files import json_items, json_lines, unwrapped
from router_core.data.locations import DataFile
from router_core.data.parquet_files import parquet_rows
from router_core.data.rows import IsHeader, Row
from router_core.data.workbooks import workbook_sheets
from router_core.errors import InputError
from router_core.settings import Settings

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")


class Dialect(Settings):
    """How a source's files were saved."""

    encoding: str = "utf-8-sig"
    """Of a text file. The default is UTF-8, with or without a byte-order mark."""
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """Of a CSV file. Default: the comma, semicolon, tab or bar of its header."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. Default: yes, but a TSV file that leaves doubt is refused."""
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


def read_tables(source: DataFile, dialect: Dialect, is_header: IsHeader) -> dict[str, list[Row]]:
    """By sheet. A file without sheets has one table, with an empty name."""
    suffix = source.path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"the file's name must end in one of {', '.join(SUFFIXES)}.")
    with source.open() as file:
        if suffix == ".xlsx":
            return workbook_sheets(file, is_header, dialect.sheet)
        if suffix == ".parquet":
            return {"": list(parquet_rows(file))}
        text = io.TextIOWrapper(file, dialect.encoding, newline="")
        try:
            if suffix in (".csv", ".tsv"):
                return {"": list(csv_rows(text, is_header, dialect.delimiter, dialect.quoted))}
            return {
                "": unwrapped(list(json_items(text)), is_header)
                if suffix == ".json"
                else list(json_lines(text))
            }
        except UnicodeError as error:
            raise InputError(
                f"not {dialect.encoding.removesuffix('-sig')} text ({getattr(error, 'reason', error)}). "
                "Save it as UTF-8, or set `encoding`, such as cp1252 or utf-16."
            ) from None
