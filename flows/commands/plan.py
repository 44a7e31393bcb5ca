"""`funnel-router plan`."""

import logging
import math
from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.console import hiding_logs, loading_libraries
from flows.commands.data_options import reads_data
from flows.commands.launching import with_scorer
from flows.commands.output import json_text, print_table
from flows.config_file import is_config, load_config, train_config
from router_core.data.files import SUFFIXES
from router_core.durations import parse_duration
from router_core.errors import InputError


@reads_data
def plan(
    files: opt.DataFiles,
    model: Annotated[
        str | None, Option(metavar="ID", help="The base model: a Hub id or a local folder.")
    ] = None,
    command: Annotated[
        Literal["train", "study"] | None,
        Option("--for", help="The command to plan. Default: train for data files, and study for a config."),
    ] = None,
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
    scorer: opt.Scorer = None,
    time: opt.Time = None,
    **reading: Any,
) -> None:
    """Show what a run would compute, what is cached, and its disk and memory, without running it."""
    # Data needs --model. Without it, a name that is no data file's is a config too, whatever its suffix.
    has_config = is_config(files) or not (model or files[1:] or files[0].lower().endswith(SUFFIXES))
    command = command or ("study" if has_config else "train")
    if command == "study" and not has_config:
        raise InputError("A study takes a YAML config, and not data files.")
    if command == "train" and until:
        raise InputError("`train` has no --until. To plan a study, give a YAML config.")
    if command == "study" and time is not None:
        raise InputError("`study` has no --time. To plan `train`, add --for train.")
    seconds = None if time is None else parse_duration(time)
    overrides = with_scorer(overrides, scorer)
    settings = (
        train_config(files, model, overrides, **reading)
        if command == "train"
        else load_config(files[0], overrides, model=model, **reading)
    )
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise InputError(f"--gpu-memory takes a number of GB above 0, such as 24, not {gpu_memory:g}.")
    if gpu_memory and (device := settings.backbone.device) in ("cpu", "mps"):
        raise InputError(
            f"--gpu-memory is for a CUDA device, but backbone.device is {device}. Set it to auto."
        )

    with loading_libraries():
        from flows.planning.checks import check_one_bundle
        from flows.planning.forecast import forecast

    if command == "train":
        check_one_bundle(settings.resolve())
    with hiding_logs(logging.INFO):
        found = forecast(settings, workspace, until, gpu_memory, seconds)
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
        print(f"The results of `{command}` take about {disk:g} GB of disk in all.")
    for note in found.memory.notes:
        print(note)
    for reason in found.unknown:
        print(f"? {reason}")
