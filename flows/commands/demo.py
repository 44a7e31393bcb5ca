"""`funnel-router demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from flows.commands import options as opt
from flows.commands.launching import exit_if_refused, train_bundle
from flows.commands.output import print_table
from flows.commands.summary import print_summary
from flows.config import TrainConfig
from flows.config_file import load_config

_PROMPTS = [  # none is in the data
    "My train is late, so get me a taxi in 55 minutes.",
    "Stell die Lautstärke bitte mal auf 37.",
    "¿Qué temperatura hace ahora en Tallinn?",
    "Fais un virement de 140 euros pour moi.",
    "帮我订6晚酒店吧。",
]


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

    from router_core import Router

    replies = Router.load(out, device=config.backbone.device).generate(_PROMPTS)
    rows = [[prompt, reply.route.expert, reply.text] for prompt, reply in zip(_PROMPTS, replies, strict=True)]
    print()
    print_table(["prompt", "expert", "answer"], rows, "New prompts")
    print(f"To serve the bundle, run: funnel-router serve {shlex.quote(out)}")
