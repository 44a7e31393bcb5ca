"""`funnel-router evaluate`."""

from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.data_options import reads_data
from flows.commands.output import print_records
from flows.commands.rows_file import check_rows_file, write_rows
from router_core import read_samples
from router_core.data.source import SourceConfig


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
        check_rows_file(rows, filter(None, inputs))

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
