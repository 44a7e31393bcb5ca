"""Load a source's rows as samples, and record every row that was skipped or truncated."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from router_core.data.choices import right_options
from router_core.data.column_maps import ColumnMap, column_maps, flattened, is_header
from router_core.data.fields import NO_REPLY, Parsed, parse_row
from router_core.data.files import check_sizes, read_tables
from router_core.data.leftovers import Leftovers, find_leftovers
from router_core.data.logs import superseded
from router_core.data.omissions import Omission, announce
from router_core.data.readers import READERS
from router_core.data.rows import NoSample, Row
from router_core.data.sample import Sample
from router_core.data.source import SourceConfig
from router_core.data.vendors import as_chat
from router_core.errors import InputError, error_context

logger = logging.getLogger(__name__)

_PUBLISHED_BAD_ROWS = 0.1  # users cannot fix a public data set, so allow this share of bad rows
_USUAL_SHAPE, _SHOWN = "question and answer", 20


@dataclass
class Loaded:
    samples: list[Sample] = field(default_factory=list)
    origins: list[tuple[str, str]] = field(default_factory=list)
    """Each sample's file, and its position in that file."""
    omissions: list[Omission] = field(default_factory=list)
    faults: list[Omission] = field(default_factory=list)
    """The omissions that are malformed rows."""
    shapes: list[str] = field(default_factory=list)
    """A short description of each row shape that was met."""
    unused: list[str] = field(default_factory=list)
    """The columns that may hold the replies to chats that have none."""
    rows: int = 0
    """The number of rows in the files, without titles and headers."""
    used_rows: int = 0
    """The number of rows that gave at least one sample."""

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
    loaded = Loaded()
    with error_context(source.place):
        allowance = check_sizes(files := source.files(), source)
        for file in files:
            with error_context(file.within):
                with read_tables(file, source, partial(is_header, source), allowance) as tables:
                    read = {sheet: list(rows) for sheet, rows in tables.items()}
                for sheet, rows in read.items():
                    name = ", sheet ".join(filter(None, [file.within or file.path.name, sheet]))
                    with error_context(sheet and f"sheet {sheet}"):
                        _add_rows(loaded, source, name, rows, file.path)
        _check(loaded, source)
    for shape in loaded.shapes:
        if shape != _USUAL_SHAPE and not source.reader:
            logger.info("%s: %s", source.name, shape)
    return loaded


def _add_rows(loaded: Loaded, source: SourceConfig, name: str, rows: list[Row], path: PurePosixPath) -> None:
    """Add one table's rows to `loaded`."""
    rows = list(flattened(source, rows))
    if not (source.reader or source.columns.keys() & {"question", "answer"}):
        rows = [*map(_as_chat, rows)]
    loaded.rows += sum(not isinstance(row.fault, NoSample) or bool(row.values) for row in rows)
    by_keys = column_maps(source, [row for row in rows if not row.fault], path.stem, path.suffix.lower())
    loaded.unused += [column for own in by_keys.values() for column in own.unused]

    results, warnings = _parsed(source, rows, by_keys)
    found: list[tuple[str, Parsed]] = []
    shapes, unread = dict.fromkeys(loaded.shapes), dict[str, str]()
    for row, parsed in zip(rows, results, strict=True):
        if isinstance(parsed, InputError):
            loaded.skip(name, row.place, parsed)
            continue
        found.append((row.place, parsed))
        loaded.omissions += [Omission(name, place, "skipped", why) for place, why in parsed.left_out.items()]
        description = by_keys[tuple(row.values)].description
        shapes["; ".join(filter(None, [parsed.shape, description])) or _USUAL_SHAPE] = None
        for key in sorted(parsed.unread):
            unread.setdefault(key, f"`{key[:40]}` ({row.place})")
    if unread:
        warnings.append(f"these parts of turns are not used: {', '.join([*unread.values()][:_SHOWN])}.")
    for warning in dict.fromkeys(warnings):
        logger.warning("%s: %s", name, warning)
    loaded.shapes = list(shapes)

    marked = [parsed.marked for _, parsed in found if parsed.marked]
    answers = iter(right_options(marked, "text" if source.reader else source.answer_as))
    for place, parsed in found:
        answer = next(answers) if parsed.marked else None
        if isinstance(answer, InputError):
            loaded.skip(name, place, answer)
            continue
        samples = parsed.samples if answer is None else [_with_option(parsed.samples[0], answer)]
        loaded.samples += samples
        loaded.origins += [(name, place)] * len(samples)
        loaded.used_rows += bool(samples)
        loaded.omissions += [Omission(name, place, "truncated", parsed.cut)] if parsed.cut else []


def _parsed(
    source: SourceConfig, rows: list[Row], by_keys: dict[tuple[str, ...], ColumnMap]
) -> tuple[list[Parsed | InputError], list[str]]:
    """Each row's result, and the warnings. Rows with another tool's leftovers are parsed again."""
    reader = READERS[source.reader] if source.reader else source
    defaults = {
        "language": source.language or reader.language,
        "topic": source.topic,
        "format": source.format or reader.format,
    }
    reviewed = superseded(rows)

    def parse(row: Row, leftovers: Leftovers | None = None) -> Parsed | InputError:
        if row.fault or not row.values:
            return row.fault or NoSample("it is empty.")
        if row.place in reviewed:
            return NoSample("a later line has feedback on the same reply.")
        try:
            cells = by_keys[tuple(row.values)].cells(row.values)
            return parse_row(row.place, cells, defaults, source.turns, leftovers)
        except InputError as error:
            return error.with_traceback(None)

    results, warnings = [*map(parse, rows)], [doubt for own in by_keys.values() for doubt in own.doubts]
    samples = [sample for own in results if isinstance(own, Parsed) for sample in own.samples]
    if not source.reader and (leftovers := find_leftovers(samples, source.unwrap)):
        results = [parse(row, leftovers) for row in rows]
        warnings.append(leftovers.description)
    return results, warnings


def _as_chat(row: Row) -> Row:
    try:
        return row if (values := as_chat(row.values)) is row.values else Row(row.place, values)
    except InputError as error:
        return replace(row, fault=error)


def _with_option(sample: Sample, answer: str) -> Sample:
    sample = replace(sample, answer=answer)
    return replace(sample, message=sample.message | {"content": sample.reply}) if sample.message else sample


def _check(loaded: Loaded, source: SourceConfig) -> None:
    def example(omission: Omission) -> str:
        file = "" if source.place.endswith(omission.file) else f"{omission.file}: "
        return f"{file}{omission.place}: {omission.reason}"

    allowed = (
        (_PUBLISHED_BAD_ROWS if source.reader else 0) if source.max_bad_rows is None else source.max_bad_rows
    )
    bad, rows = len(loaded.faults), len(loaded.faults) + loaded.used_rows
    if bad > allowed * rows:
        advice = (
            f" {bad} of {rows} rows are malformed; `max_bad_rows` (--max-bad-rows) sets the share "
            "of rows that may be skipped."
        )
        raise InputError(example(loaded.faults[0]) + (advice if loaded.samples else ""))
    if not loaded.samples:
        fault = (
            f"no row is a sample. {example(loaded.omissions[-1])}" if loaded.omissions else "it has no rows."
        )
        hint = (
            f" If one of the columns {loaded.unused[:_SHOWN]} holds the replies, pass --column answer=NAME."
        )
        raise InputError(fault + hint * (bool(loaded.unused) and fault.endswith(NO_REPLY)))
