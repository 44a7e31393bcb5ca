"""Load a source's rows as samples, and record every row that was skipped or truncated."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from router_core.data.choices import right_options
from router_core.data.column_maps import column_maps, flattened, is_header
from router_core.data.fields import Parsed, parse_row
from router_core.data.files import check_sizes, read_tables
from router_core.data.logs import superseded
from router_core.data.omissions import Omission, announce
from router_core.data.readers import READERS
from router_core.data.rows import NoSample, Row
from router_core.data.sample import Sample
from router_core.data.source import SourceConfig
from router_core.errors import InputError, error_context

logger = logging.getLogger(__name__)

_PUBLISHED_BAD_ROWS = 0.1  # users cannot fix a public data set, so allow this share of bad rows
_USUAL_SHAPE = "question and answer"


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
                for sheet, rows in read_tables(file, source, partial(is_header, source), allowance).items():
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
    reader = READERS[source.reader] if source.reader else source
    defaults = {
        "language": source.language or reader.language,
        "topic": source.topic,
        "format": source.format or reader.format,
    }
    rows = list(flattened(source, rows))
    reviewed = superseded(rows)
    loaded.rows += sum(not isinstance(row.fault, NoSample) for row in rows)
    by_keys = column_maps(source, rows, path.stem, path.suffix.lower())
    for doubt in dict.fromkeys(doubt for own in by_keys.values() for doubt in own.doubts):
        logger.warning("%s: %s", name, doubt)
    found: list[tuple[str, Parsed]] = []
    shapes = dict.fromkeys(loaded.shapes)
    for row in rows:
        try:
            if row.fault or not row.values:
                raise row.fault or NoSample("it is empty.")
            if row.place in reviewed:
                raise NoSample("a later line has feedback on the same reply.")
            column_map = by_keys[tuple(row.values)]
            parsed = parse_row(row.place, column_map.cells(row.values), defaults, source.turns)
        except InputError as error:
            loaded.skip(name, row.place, error)
            continue
        found.append((row.place, parsed))
        loaded.omissions += [Omission(name, place, "skipped", why) for place, why in parsed.left_out.items()]
        shapes["; ".join(filter(None, [parsed.shape, column_map.description])) or _USUAL_SHAPE] = None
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
        raise InputError(
            f"no row is a sample. {example(loaded.omissions[-1])}" if loaded.omissions else "it has no rows."
        )
