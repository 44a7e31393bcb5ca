"""`funnel-router plan`."""

import logging
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import hiding_logs, loading_libraries
from flows.commands.output import json_text, print_table
from flows.config_file import load_config


def plan(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
    format: Annotated[Literal["table", "json"], Option(help="The output format.")] = "table",
) -> None:
    """Show what a study would compute, what is cached and the disk it needs, without running it."""
    settings = load_config(config, overrides or [])

    with loading_libraries():
        from flows.planning.forecast import forecast

    with hiding_logs(logging.INFO):
        found = forecast(settings, workspace, until)
    if format == "json":
        print(json_text(asdict(found)))
        return
    for title, rows in (("Tasks", found.stages), ("Adapters", found.adapters)):
        if rows:
            print_table(
                list(rows[0]), [["?" if v is None else v for v in row.values()] for row in rows], title
            )
    for reason in found.unknown:
        print(f"? {reason}")
