"""`funnel-router compare`."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.data_options import reads_data
from flows.commands.launching import WORSE
from flows.commands.output import json_text, print_table
from router_core import read_samples
from router_core.bundle.folder import Bundle


@reads_data
def compare(
    old: Annotated[str, Argument(help="The bundle in service.")],
    new: Annotated[str, Argument(help="The bundle that would replace it.")],
    file: opt.DataFile,
    scorer: opt.Scorer = None,
    all_rows: Annotated[
        bool, Option("--all-rows", help="Also score the rows that one of the bundles was trained on.")
    ] = False,
    format: Annotated[Literal["table", "json"], Option(help="The output format.")] = "table",
    model: opt.BaseCopy = None,
    device: opt.Device = "auto",
    dtype: opt.Dtype = "auto",
    **reading: Any,
) -> None:
    """Score two bundles on the same rows, and count the routes that moved. Exits with 3 if NEW is worse."""
    bundles, samples = (Bundle.open(old), Bundle.open(new)), read_samples(file, **reading)

    with loading_libraries():
        from router_core import Router
        from router_core.evaluation.bundle_comparison import BundleComparison
        from router_core.evaluation.scorers import find_scorer
        from router_core.evaluation.scoring import check_formats

    chosen = None if scorer is None else find_scorer(scorer)
    if chosen:
        check_formats(chosen, samples)

    def load(bundle: Bundle) -> Router:
        return Router.load(bundle.folder, model=model, device=device, dtype=dtype)

    found = BundleComparison.of(*bundles, load, samples, chosen, all_rows)
    if format == "json":
        print(json_text(asdict(found)))
    else:
        for title, rows in (
            ("Scores, by the new bundle's expert", found.scores),
            ("Moved routes", found.moved),
        ):
            if rows:
                cells = [[f"{v:.3f}" if isinstance(v, float) else v for v in row.values()] for row in rows]
                print_table(list(rows[0]), cells, title)
        print(f"{sum(move['prompts'] for move in found.moved)} of {found.prompts} prompts change expert.")
        print(found.overall.sentence("The new bundle", "the old one"))
    if found.overall.is_worse:
        raise Exit(WORSE)
