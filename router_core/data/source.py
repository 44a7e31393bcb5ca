"""The config of one data source: where its files are, and how to read them."""

import hashlib
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from router_core.data.choices import Reading
from router_core.data.columns import FIELDS, JOINABLE
from router_core.data.fields import Turns
from router_core.data.files import SUFFIXES, Dialect
from router_core.data.locations import DataFile, download, find_files, name_of, on_hub
from router_core.data.readers import READERS, ReaderName
from router_core.data.sample import Format
from router_core.data.unpacking import check_archives
from router_core.errors import error_context, suggest
from router_core.settings import AddedLater, Several
from router_core.urls import check_location


class SourceConfig(Dialect):
    """One entry of `sources`."""

    # Results depend on the files' content, not on their location.
    operational = Dialect.operational | {"path", "revision"}
    has_answers: ClassVar[bool] = True

    path: Annotated[str, AfterValidator(check_location)] | None = None
    """A data file, a folder, a glob pattern, a zip archive, or a data set on the Hugging Face Hub."""
    reader: ReaderName | None = None
    """The public data set whose format the files have. Without a `path`, it is downloaded from the Hub."""
    revision: str | None = None
    """The branch, tag or commit of the data set on the Hub."""
    name: str = ""
    """The source's name, shown in the `source` column in SQL. Default: the reader's or the file's name."""
    limit: PositiveInt | None = None
    """The maximum number of rows to use. They are drawn at random, with a fixed seed."""
    columns: dict[str, Several[str] | None] = Field(default_factory=dict)
    """Maps a sample's fields to the file's columns. Set a field to null to ignore the column of that name."""
    language: str | None = None
    """The language of rows that do not specify one."""
    topic: str | None = None
    """The topic of rows that do not specify one."""
    format: Format | None = None
    """The format (qa, mcq or call) of rows that do not specify one. Default: inferred per row."""
    answer_as: Reading | None = None
    """How multiple-choice answers refer to their option. Needed only if the file is ambiguous."""
    turns: Turns = "all"
    """Which assistant turns of a chat are learned: all, the replies to a user, or the last such reply."""
    unwrap: Annotated[bool | None, AddedLater(None)] = None
    """Whether to take texts out of what wraps them: ["Paris"], an end token, escapes. Default: inferred."""
    max_bad_rows: float | None = Field(default=None, ge=0, le=1)
    """The share of rows that may be malformed. They are skipped. Default: 0, or 0.1 with a `reader`."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(named := values.get("reader") or values.get("path"), str):
            return {**values, "name": values.get("name") or name_of(named)}  # Prefect's form sends ""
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
            raise ValueError("a `reader` defines its own columns. Remove either `columns` or `reader`")
        return self

    @property
    def place(self) -> str:
        """The source's path, or its id on the Hub."""
        return self._hub[0] if self._hub else str(self.path)

    @property
    def _hub(self) -> tuple[str, str] | None:
        if self.path is not None:
            return on_hub(self.path)
        return READERS[self.reader].hub if self.reader else None

    def digest(self) -> str:
        """A hash of the files' content. With a reader it includes the file names, which readers may use."""
        digest = hashlib.sha256()
        with error_context(self.place):
            check_archives(files := self.files(), self.max_unpacked_mb)
            for file in files:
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
