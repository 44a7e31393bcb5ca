"""`funnel-router train`."""

from typing import Annotated, Any

from typer import Option

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.launching import exit_if_refused, run_name, train_bundle, with_scorer
from flows.commands.summary import print_summary
from flows.config_file import is_config, train_config
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate_source
from router_core.bundle.local_models import model_location
from router_core.errors import InputError


@reads_data
def train(
    files: opt.DataFiles,
    out: opt.Out,
    model: Annotated[
        str | None,
        Option(metavar="ID", help="The base model: a Hub id or a local folder. With --from: the bundle's."),
    ] = None,
    from_bundle: Annotated[
        str | None,
        Option(
            "--from",
            metavar="BUNDLE",
            help="Keep this bundle's router, ids and names, and retrain the experts whose rows changed. "
            "Give all the data, old and new.",
        ),
    ] = None,
    force: opt.Force = False,
    time: opt.Time = None,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    examples: opt.Examples = 0,
    scorer: opt.Scorer = None,
    rerun: opt.Rerun = False,
    **reading: Any,
) -> None:
    """Train a bundle of experts on your data, and compare it with one adapter."""
    if not model and from_bundle:
        model = model_location(Bundle.open(locate_source(from_bundle, out)).manifest.base.model)
    if not (model or is_config(files)):
        raise InputError("Name the base model with --model, or a bundle to retrain with --from.")
    config = train_config(
        files, model, with_scorer(overrides, scorer), name=run_name("train", out), **reading
    )
    run_id = train_bundle(config, out, workspace, examples, rerun, from_bundle, force, time)
    tables = "choices", "compute", "scorers", "scores", "languages", "coverage"
    print_summary(workspace, run_id, *tables, verdict=True)
    exit_if_refused(workspace, run_id)
