"""A source of data, and how to read it as samples."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from router_core.data.choices import Marked, Reading, right_options
from router_core.data.columns import FIELDS, JOINABLE, match_columns
from router_core.data.fields import parse_row
from router_core.data.files import SUFFIXES, Row, read_rows
from router_core.data.locations import DataFile, download, find_files
from router_core.data.readers import READERS, Origin, Reader, ReaderName
from router_core.data.sample import Format, Sample
from router_core.errors import InputError, suggest
from router_core.settings import Settings, Several
from router_core.urls import check_location

logger = logging.getLogger(__name__)


class SourceConfig(Settings):
    """One entry of `sources`."""

    operational = frozenset(
        {"path", "revision"}
    )  # results depend on the file's content, not on where it lies

    path: Annotated[str, AfterValidator(check_location)] | None = None
    """A .jsonl, .json, .csv, .tsv or .parquet file, or a folder or zip archive of them."""
    reader: ReaderName | None = None
    """The public data set whose layout the files have. Without a `path` it comes from the Hub."""
    revision: str | None = None
    """Of the data set on the Hub."""
    name: str = ""
    """The `source` column in SQL. Default: the reader's name, or the file's."""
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
        if isinstance(values, dict) and isinstance(named := values.get("reader") or values.get("path"), str):
            return {**values, "name": values.get("name") or PurePath(named).stem}  # a form sends ""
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

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.path is None and not (self.reader and READERS[self.reader].hub):
            on_hub = ", ".join(name for name, reader in READERS.items() if reader.hub)
            raise ValueError(f"a source needs a `path`, or a `reader` that loads from the Hub: {on_hub}")
        if self.reader and self.columns:
            raise ValueError("a `reader` knows its own columns. Leave out `columns`, or `reader`")
        return self

    @property
    def place(self) -> str:
        """The path, or the id on the Hub."""
        return self._hub[0] if self._hub else str(self.path)

    @property
    def _hub(self) -> tuple[str, str] | None:
        return READERS[self.reader].hub if self.reader and self.path is None else None

    def digest(self) -> str:
        """A hash of the files' content, and of their names where a reader may use them."""
        digest = hashlib.sha256()
        with _blaming(self.place):
            for file in self._files():
                digest.update(hashlib.sha256(file.read()).digest())
                digest.update(file.path.stem.encode() if self.reader else b"")
        return digest.hexdigest()

    def read(self) -> list[Sample]:
        """Every row as a sample, in file order. `limit` applies later, when a study draws its rows."""
        with _blaming(self.place):
            tables = []
            for file in self._files():
                with _blaming(file.within):
                    if not (rows := read_rows(file, self.encoding, self.delimiter, self.quoted)):
                        raise InputError("the file has no rows.")
                    tables.append((file, rows))
            return self._by_reader(READERS[self.reader], tables) if self.reader else self._by_columns(tables)

    def _files(self) -> list[DataFile]:
        paths = download(*self._hub, self.revision) if self._hub else [str(self.path)]
        files = [file for path in paths for file in find_files(path, SUFFIXES)]
        folder = READERS[self.reader].folder if self.reader else None
        return [file for file in files if file.path.parent.name == folder] or files

    def _by_columns(self, tables: list[tuple[DataFile, list[Row]]]) -> list[Sample]:
        defaults = {"language": self.language, "topic": self.topic, "format": self.format}
        samples: list[Sample] = []
        unused: dict[str, None] = {}
        for file, rows in tables:
            with _blaming(file.within):
                found = _columns(rows)
                columns = match_columns(found, self.columns)
                marked: dict[int, Marked] = {}
                for where, row in rows:
                    cells = {
                        field: {name: row.get(name) for name in names} for field, names in columns.items()
                    }
                    with _blaming(where):
                        sample, question = parse_row(where, cells, defaults)
                    if question:
                        marked[len(samples)] = question
                    samples.append(sample)
                for index, text in zip(
                    marked, right_options([*marked.values()], self.answer_as), strict=True
                ):
                    samples[index] = replace(samples[index], answer=text)
            used = {name for names in columns.values() for name in names}
            unused |= dict.fromkeys(column for column in found if column and column not in used)
        if unused:
            logger.info("%s: columns not used: %s", self.name, ", ".join(unused))
        return samples

    def _by_reader(self, reader: Reader, tables: list[tuple[DataFile, list[Row]]]) -> list[Sample]:
        """Nobody can mend a published file, so a few unusable rows are counted and passed over."""
        defaults = {
            "language": self.language or reader.language,
            "topic": self.topic,
            "format": self.format or reader.format,
        }
        samples, faults, unwanted = [], [], 0
        for file, rows in tables:
            found = _columns(rows)
            if missing := [name for name in reader.columns if name not in found]:
                raise InputError(
                    f"{self.reader} needs the columns {missing}, but {file.path.name} has {found}."
                )
            for where, row in rows:
                try:
                    values = reader.convert(
                        dict.fromkeys(found) | row, Origin(file.path.stem, self.answer_as)
                    )
                    if values is None:
                        unwanted += 1
                    else:
                        samples.append(parse_row(where, {f: {f: v} for f, v in values.items()}, defaults)[0])
                except InputError as error:
                    faults.append(f"{file.path.name}, {where}: {error}")
        if unwanted:
            logger.info("%s: %d rows are not of the kind that %s takes", self.name, unwanted, self.reader)
        if faults:
            message = f"{len(faults)} of {len(faults) + len(samples)} rows are unusable, such as {faults[0]}"
            if 9 * len(faults) > len(samples):
                raise InputError(message)
            logger.warning("%s: %s They are left out.", self.name, message)
        if not samples:
            raise InputError(f"no row is of the kind that {self.reader} takes.")
        return samples


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(column for _, row in rows for column in row))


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
        raise type(error)(f"{place}: {error}" if place else str(error)) from None
