"""`funnel-router demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flows.commands import options as opt
from flows.commands.launching import exit_if_refused, train_bundle
from flows.commands.summary import print_summary
from flows.config import TrainConfig
from flows.config_file import load_config


def demo(
    workspace: opt.WorkspacePath = "workspace",
    out: Annotated[str | None, Option(metavar="BUNDLE", help="Default: `bundle` in the workspace.")] = None,
    overrides: opt.Overrides = None,
    rerun: opt.Rerun = False,
    force: opt.Force = False,
) -> None:
    """Train a small bundle on built-in, model-written data. Needs no key, server or GPU."""
    config = TrainConfig.parse(load_config("demo", overrides or []))
    out = out or ("bundle" if "://" in workspace else str(Path(workspace) / "bundle"))
    run_id = train_bundle(config, out, workspace, rerun=rerun, force=force)
    print_summary(workspace, run_id, "clusters", "partitions", "scores")
    exit_if_refused(workspace, run_id)
