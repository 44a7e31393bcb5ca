"""`funnel-router evaluate`."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.data_options import reads_data
from flows.commands.output import json_text, print_records
from router_core import read_samples
from router_core.data.source import SourceConfig
from router_core.errors import InputError

logger = logging.getLogger(__name__)

_ROW_KEYS = {"question", "gold", "expert", "answer", "scorer", "score"}


@reads_data
def evaluate(
    bundle: opt.BundlePath,
    file: opt.DataFile,
    scorer: opt.Scorer = None,
    by: Annotated[Literal["expert", "language"], Option(help="What to group the scores by.")] = "expert",
    format: opt.RowFormat = "table",
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    min_confidence: opt.MinConfidence = 0.0,
    route_turns: opt.RouteTurns = None,
    quantization: opt.Quantization = None,
    rows: Annotated[
        str | None,
        Option(metavar="OUT.jsonl", help="Also write each row's route, answer and score to this file."),
    ] = None,
    **reading: Any,
) -> None:
    """Score a bundle on every row of a file."""
    samples = read_samples(file, **reading)
    if rows is not None:
        data = SourceConfig.parse({"path": file, **reading}).files()
        code = (scorer or "").rpartition(":")[0]
        inputs = [file, *(found.location for found in data), bundle, model, code]
        _check_rows_file(rows, filter(None, inputs))

    with loading_libraries():
        from router_core import Router
        from router_core.evaluation import bundle_scores
        from router_core.evaluation.scorers import find_scorer
        from router_core.evaluation.scoring import check_formats

    chosen = None if scorer is None else find_scorer(scorer)
    if chosen:
        check_formats(chosen, samples)
    router = Router.load(
        bundle,
        model=model,
        device=device,
        dtype=dtype,
        min_confidence=min_confidence,
        turns=route_turns,
        quantization=quantization,
    )
    scored = list(bundle_scores.score_rows(router, samples, chosen))
    if rows is not None:
        write_rows(rows, bundle_scores.row_records(scored))
    print_records(format, bundle_scores.mean_scores(scored, by))


def _check_rows_file(out: str, inputs: Iterable[str]) -> None:
    """Fail now if `write_rows` would fail later, or would write into one of these files or folders."""
    if not out or "://" in out:
        raise InputError(f"--rows takes the path of a local file, not {out!r}.")
    with _draft_for(out, inputs):
        _check_replaceable(out)


def write_rows(out: str, records: Iterable[dict[str, Any]]) -> None:
    """An earlier file is replaced only by a complete one."""
    with _draft_for(out, ()) as draft:
        # Half of a surrogate pair has no UTF-8 form, and its backslash form is a JSON escape.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(f"{json_text(record)}\n" for record in records)
        _check_replaceable(out)
        if Path(out).exists():
            shutil.copymode(out, draft)
        draft.replace(Path(out).resolve())
    logger.info("Wrote the rows to %s", out)


def _check_replaceable(out: str) -> None:
    if Path(out).exists():
        with Path(out).open("rb") as file:
            if not all(map(_is_scored_row, file)):
                raise InputError(
                    f"--rows {out} would replace a file that `evaluate` did not write. Remove it, or choose "
                    "another name."
                )


def _is_scored_row(line: bytes) -> bool:
    try:
        return json.loads(line).keys() >= _ROW_KEYS
    except (ValueError, AttributeError):
        return False


@contextmanager
def _draft_for(out: str, inputs: Iterable[str]) -> Iterator[Path]:
    try:
        path = Path(out).resolve()
        if path.exists() and not path.is_file():
            raise InputError(f"--rows {out} is not a regular file. Name one, such as rows.jsonl.")
        places = [place for place in (path, *path.parents) if place.exists()]
        for given in (Path(name).expanduser() for name in inputs):
            if given.exists() and any(map(given.samefile, places)):
                raise InputError(f"--rows {out} would change the input {given}. Choose another place.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".rows-", dir=path.parent) as folder:
            yield Path(folder) / path.name
    except OSError as error:
        raise InputError(f"Cannot write --rows {out}: {error.strerror or error}.") from None
