"""A source of data: where its files are, and how to read them."""

import hashlib
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from router_core.data.choices import Reading
from router_core.data.columns import FIELDS, JOINABLE
from router_core.data.files import SUFFIXES, Dialect
from router_core.data.locations import DataFile, download, find_files, name_of, on_hub
from router_core.data.readers import READERS, ReaderName
from router_core.data.sample import Format
from router_core.errors import error_context, suggest
from router_core.settings import Several
from router_core.urls import check_location


class SourceConfig(Dialect):
    """One entry of `sources`."""

    # Results depend on the files' content, not on where they lie.
    operational = frozenset({"path", "revision"})

    path: Annotated[str, AfterValidator(check_location)] | None = None
    """A data file; a folder, pattern or zip archive of them; or a data set on the Hugging Face Hub."""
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
    turns: Literal["last", "all"] = "last"
    """Which of a chat's exchanges are samples."""
    max_bad_rows: float | None = Field(default=None, ge=0, le=1)
    """The share of rows that may be malformed, and are then skipped. Default: 0; for a reader, 0.1."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(named := values.get("reader") or values.get("path"), str):
            return {**values, "name": values.get("name") or name_of(named)}  # a form sends ""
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

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.path is None and not (self.reader and READERS[self.reader].hub):
            hosted = ", ".join(name for name, reader in READERS.items() if reader.hub)
            raise ValueError(f"a source needs a `path`, or a `reader` that loads from the Hub: {hosted}")
        if self.reader and self.columns:
            raise ValueError("a `reader` knows its own columns. Leave out `columns`, or `reader`")
        return self

    @property
    def place(self) -> str:
        """The path, or the id on the Hub."""
        return self._hub[0] if self._hub else str(self.path)

    @property
    def _hub(self) -> tuple[str, str] | None:
        if self.path is not None:
            return on_hub(self.path)
        return READERS[self.reader].hub if self.reader else None

    def digest(self) -> str:
        """A hash of the files' content, and of their names where a reader may use them."""
        digest = hashlib.sha256()
        with error_context(self.place):
            for file in self.files():
                with error_context(file.within), file.open() as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())  # type: ignore[call-overload]
                digest.update(file.path.stem.encode() if self.reader else b"")
        return digest.hexdigest()

    def files(self) -> list[DataFile]:
        files = (
            download(*self._hub, self.revision, SUFFIXES)
            if self._hub
            else find_files(str(self.path), SUFFIXES)
        )
        folder = READERS[self.reader].folder if self.reader else None
        return [file for file in files if file.path.parent.name == folder] or files
