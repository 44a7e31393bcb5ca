"""A data file, and how to read it as samples."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pydantic import Field, PositiveInt, field_validator, model_validator

from router_core.data.choices import Marked, Reading, right_options
from router_core.data.columns import FIELDS, JOINABLE, match_columns
from router_core.data.fields import parse_row
from router_core.data.files import open_file, read_rows
from router_core.data.sample import Format, Sample
from router_core.errors import InputError, suggest
from router_core.settings import Settings, Several

logger = logging.getLogger(__name__)


class SourceConfig(Settings):
    """One entry of `sources`."""

    operational = frozenset({"path"})  # results depend on the file's content, not on where it lies

    path: str
    """A .jsonl, .json, .csv, .tsv or .parquet file."""
    name: str = Field(default="", min_length=1)
    """The `source` column in SQL. Default: the file's name."""
    limit: PositiveInt | None = None
    """Take a seeded sample of at most this many rows."""
    columns: dict[str, Several[str] | None] = Field(default_factory=dict)
    """The file's column for a field of the sample; null ignores a column that bears the field's name."""
    language: str | None = None
    """For rows without one."""
    topic: str | None = None
    """For rows without one."""
    format: Format | None = None
    """For rows without one. Default: inferred row by row."""
    answer_as: Reading | None = None
    """How multiple-choice answers name their option, where the file does not settle it."""
    encoding: str = "utf-8-sig"
    """Of a text file. The default is UTF-8, with or without a byte-order mark."""
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    """Of a CSV file. Default: the comma, semicolon or tab of its header."""
    quoted: bool | None = None
    """Whether double quotes enclose cells. Default: yes, but a TSV file that leaves doubt is refused."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("path"), str):
            return {"name": PurePath(values["path"]).stem, **values}
        return values

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: dict[str, list[str] | None]) -> dict[str, list[str] | None]:
        for field, names in columns.items():
            if field not in FIELDS:
                raise ValueError(f"a sample has no field {field!r}. {suggest(field, FIELDS)}")
            if not names and field in ("question", "answer"):
                raise ValueError(f"the {field} needs a column")
            if names and len(names) > 1 and field not in JOINABLE:
                raise ValueError(f"{field} takes one column, not {names}")
        return columns

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"unknown text encoding {encoding!r}") from None
        return encoding

    def digest(self) -> str:
        """A hash of the file's content."""
        with _blaming(self.path), open_file(self.path) as file:
            return hashlib.sha256(file.read()).hexdigest()

    def read(self) -> list[Sample]:
        """Every row as a sample, in file order. `limit` applies later, when a study draws its rows."""
        with _blaming(self.path):
            rows = read_rows(self.path, self.encoding, self.delimiter, self.quoted)
            if not rows:
                raise InputError("the file has no rows.")
            found = list(dict.fromkeys(column for _, row in rows for column in row))
            columns = match_columns(found, self.columns)
            defaults = {"language": self.language, "topic": self.topic, "format": self.format}

            samples: list[Sample] = []
            marked: dict[int, Marked] = {}
            for where, row in rows:
                cells = {field: {name: row.get(name) for name in names} for field, names in columns.items()}
                with _blaming(where):
                    sample, question = parse_row(where, cells, defaults)
                if question:
                    marked[len(samples)] = question
                samples.append(sample)
            for index, text in zip(marked, right_options(list(marked.values()), self.answer_as), strict=True):
                samples[index] = replace(samples[index], answer=text)

        used = {name for names in columns.values() for name in names}
        if unused := [column for column in found if column and column not in used]:
            logger.info("%s: columns not used: %s", self.name, ", ".join(unused))
        return samples


def read_samples(path: str | os.PathLike[str], **options: Any) -> list[Sample]:
    """Read every row of a data file. `options` are a source's config keys, such as `columns`."""
    if "limit" in options:
        raise InputError("read_samples reads the whole file; `limit` applies to a study's sources.")
    return SourceConfig.parse({"path": os.fspath(path), **options}).read()


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
