"""`funnel-router plan`."""

import logging
import math
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import hiding_logs, loading_libraries
from flows.commands.output import json_text, print_table
from flows.config_file import load_config
from router_core.errors import InputError


def plan(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
    format: Annotated[Literal["table", "json"], Option(help="The output format.")] = "table",
    gpu_memory: Annotated[
        float | None,
        Option(
            metavar="GB", help="Propose settings that fit a GPU with this memory. Default: this machine's."
        ),
    ] = None,
) -> None:
    """Show what a study would compute, what is cached, and its disk and memory, without running it."""
    settings = load_config(config, overrides or [])
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise InputError(f"--gpu-memory takes a number of GB above 0, such as 24, not {gpu_memory:g}.")
    if gpu_memory and (device := settings.backbone.device) in ("cpu", "mps"):
        raise InputError(
            f"--gpu-memory is for a CUDA device, but backbone.device is {device}. Set it to auto."
        )

    with loading_libraries():
        from flows.planning.forecast import forecast

    with hiding_logs(logging.INFO):
        found = forecast(settings, workspace, until, gpu_memory)
    if format == "json":
        print(json_text(asdict(found)))
        return
    for title, rows in (
        ("Tasks", found.stages),
        ("Adapters", found.adapters),
        ("Memory", found.memory.stages),
    ):
        if rows:
            print_table(
                list(rows[0]), [["?" if v is None else v for v in row.values()] for row in rows], title
            )
    if (disk := found.stages[-1]["disk GB"]) is not None:
        print(f"The study's results take about {disk:g} GB of disk in all.")
    for note in found.memory.notes:
        print(note)
    for reason in found.unknown:
        print(f"? {reason}")
