"""Load a source's rows as samples, and record every row that was skipped or truncated."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from router_core.data.choices import right_options
from router_core.data.columns import MissingColumn, match_columns
from router_core.data.fields import Cells, Parsed, parse_row
from router_core.data.files import read_tables
from router_core.data.omissions import Omission, announce
from router_core.data.readers import READERS, Origin
from router_core.data.rows import NoSample, Row
from router_core.data.sample import Sample
from router_core.data.source import SourceConfig
from router_core.errors import InputError, error_context

logger = logging.getLogger(__name__)

_PUBLISHED_BAD_ROWS = 0.1  # users cannot fix a public data set, so allow this share of bad rows

Layout = Callable[[dict[str, Any]], Cells]


@dataclass
class Loaded:
    samples: list[Sample] = field(default_factory=list)
    origins: list[tuple[str, str]] = field(default_factory=list)
    """Each sample's file, and its position in that file."""
    omissions: list[Omission] = field(default_factory=list)
    faults: list[Omission] = field(default_factory=list)
    """The omissions that are malformed rows."""

    def skip(self, file: str, place: str, error: InputError) -> None:
        self.omissions.append(Omission(file, place, "skipped", str(error)))
        if not isinstance(error, NoSample):
            self.faults.append(self.omissions[-1])


def read_samples(path: str | os.PathLike[str], **options: Any) -> list[Sample]:
    """Read every row of a data file. `options` are a source's config keys, such as `columns`."""
    if "limit" in options:
        raise InputError("read_samples reads the whole file; `limit` applies to a study's sources.")
    loaded = load_source(SourceConfig.parse({"path": os.fspath(path), **options}))
    announce(loaded.omissions)
    return loaded.samples


def load_source(source: SourceConfig) -> Loaded:
    """Load all samples in file order. `limit` is applied later, when a study draws its rows."""
    loaded, layouts = Loaded(), []
    with error_context(source.place):
        for file in source.files():
            with error_context(file.within):
                for sheet, rows in read_tables(file, source, partial(_is_header, source)).items():
                    name = ", sheet ".join(filter(None, [file.within or file.path.name, sheet]))
                    with error_context(sheet and f"sheet {sheet}"):
                        layouts += _add_rows(loaded, source, name, rows, file.path.stem)
        _check(loaded, source)
    for description in filter(None, dict.fromkeys(layouts)):
        logger.info("%s: %s", source.name, description)
    return loaded


def _is_header(source: SourceConfig, names: list[str]) -> bool:
    try:
        _layout(source, names, "")
    except InputError as error:
        return not isinstance(error, MissingColumn)
    return True


def _layout(source: SourceConfig, found: list[str], stem: str) -> tuple[Layout, str]:
    """Return a function that maps a row's values to a sample's fields, and a description for the log."""
    if source.reader:
        return _published_layout(source, found, stem), ""
    known = [
        name for name, reader in READERS.items() if set(reader.columns) <= set(found) and not source.columns
    ]
    hint = f" It looks like {known[0]}: pass --reader {known[0]}, or set `reader`." if known else ""
    if known and READERS[known[0]].selective:
        raise InputError(f"some of the file's rows are marked as wrong answers.{hint}")
    try:
        columns = match_columns(found, source.columns)
    except MissingColumn as error:
        raise MissingColumn(f"{error}{hint}") from None
    description = [f"{name} from {' + '.join(own)}" for name, own in columns.items() if own != [name]]
    if unused := [column for column in found if not any(column in own for own in columns.values())]:
        description.append(f"columns not used: {', '.join(unused)}")
    return lambda row: {name: {c: row.get(c) for c in own} for name, own in columns.items()}, "; ".join(
        description
    )


def _published_layout(source: SourceConfig, found: list[str], stem: str) -> Layout:
    assert source.reader is not None
    reader = READERS[source.reader]
    if missing := [name for name in reader.columns if name not in found]:
        raise MissingColumn(f"{source.reader} needs the columns {missing}, but the file has {found}.")

    def layout(row: dict[str, Any]) -> Cells:
        values = reader.convert(dict.fromkeys(found) | row, Origin(stem, source.answer_as))
        if values is None:
            raise NoSample(f"it is not of the kind that {source.reader} takes.")
        return {name: {name: value} for name, value in values.items()}

    return layout


def _layouts(source: SourceConfig, rows: list[Row], stem: str) -> dict[tuple[str, ...], tuple[Layout, str]]:
    """One layout per set of keys, since a JSON file may mix row formats.

    A row that lacks required keys is read with the layout of a complete row.
    """
    shapes = dict.fromkeys(tuple(row.values) for row in rows if row.values)
    complete = (
        [] if source.reader or source.columns else [keys for keys in shapes if _is_header(source, [*keys])]
    )
    usual = complete[0] if complete else dict.fromkeys(key for keys in shapes for key in keys)
    return {
        keys: _layout(source, [*filter(None, keys if keys in complete else usual)], stem) for keys in shapes
    }


def _add_rows(loaded: Loaded, source: SourceConfig, name: str, rows: list[Row], stem: str) -> list[str]:
    """Add one table's rows to `loaded`. Returns the descriptions of the layouts that were used."""
    reader = READERS[source.reader] if source.reader else source
    defaults = {
        "language": source.language or reader.language,
        "topic": source.topic,
        "format": source.format or reader.format,
    }
    layouts, every_turn = _layouts(source, rows, stem), source.turns == "all"
    found: list[tuple[str, Parsed]] = []
    for row in rows:
        try:
            if row.fault or not row.values:
                raise row.fault or NoSample("it is empty.")
            cells = layouts[tuple(row.values)][0](row.values)
            found += [(row.place, parsed) for parsed in parse_row(row.place, cells, defaults, every_turn)]
        except InputError as error:
            loaded.skip(name, row.place, error)

    marked = [parsed.marked for _, parsed in found if parsed.marked]
    answers = iter(right_options(marked, "text" if source.reader else source.answer_as))
    for place, parsed in found:
        answer = next(answers) if parsed.marked else parsed.sample.answer
        if isinstance(answer, InputError):
            loaded.skip(name, place, answer)
            continue
        loaded.samples.append(replace(parsed.sample, answer=answer))
        loaded.origins.append((name, place))
        loaded.omissions += [Omission(name, place, "truncated", parsed.cut)] if parsed.cut else []
    return [description for _, description in layouts.values()]


def _check(loaded: Loaded, source: SourceConfig) -> None:
    def example(omission: Omission) -> str:
        file = "" if source.place.endswith(omission.file) else f"{omission.file}: "
        return f"{file}{omission.place}: {omission.reason}"

    allowed = (
        (_PUBLISHED_BAD_ROWS if source.reader else 0) if source.max_bad_rows is None else source.max_bad_rows
    )
    bad, rows = len(loaded.faults), len(loaded.faults) + len(loaded.samples)
    if bad > allowed * rows:
        advice = (
            f" {bad} of {rows} rows are malformed; `max_bad_rows` (--max-bad-rows) sets the share "
            "of rows that may be skipped."
        )
        raise InputError(example(loaded.faults[0]) + (advice if loaded.samples else ""))
    if not loaded.samples:
        raise InputError(
            f"no row is a sample. {example(loaded.omissions[-1])}" if loaded.omissions else "it has no rows."
        )
