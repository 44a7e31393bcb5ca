"""`funnel-router train`."""

from typing import Any

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.launching import run_name, train_bundle, with_scorer
from flows.commands.summary import print_summary
from flows.config_file import train_config


@reads_data
def train(
    files: opt.DataFiles,
    model: opt.BaseModel,
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    examples: opt.Examples = 0,
    scorer: opt.Scorer = None,
    rerun: opt.Rerun = False,
    **reading: Any,
) -> None:
    """Train a bundle of experts on your data, and compare it with one adapter."""
    config = train_config(
        files, model, with_scorer(overrides, scorer), name=run_name("train", out), **reading
    )
    run_id = train_bundle(config, out, workspace, examples, rerun)
    print_summary(workspace, run_id, "choices", "compute", "scorers", "scores", "languages", verdict=True)
