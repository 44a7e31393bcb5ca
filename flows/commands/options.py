"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

from flows.config import Until
from router_core.evaluation.scorers import SCORERS

Config = Annotated[str, Argument(help="A YAML file, or a preset: demo or paper.")]
BundlePath = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's folder, or its id on the Hub.")]
DataFile = Annotated[str, Argument(help="A data file, a folder, a glob pattern, or a Hub data set's id.")]
DataFiles = Annotated[
    list[str],
    Argument(metavar="FILE...", help="One or more data files, folders, glob patterns or Hub data sets."),
]
BaseModel = Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a local folder.")]

WorkspacePath = Annotated[str, Option(metavar="DIR", help="The folder or URL for artifacts and results.")]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, such as seed=1. Can be repeated. The settings are listed in docs/.",
    ),
]
StopAt = Annotated[Until | None, Option(help="Stop after clustering, before any LoRA training.")]
Run = Annotated[str | None, Option(metavar="NAME|ID", help="The run. Default: the one that started last.")]
Out = Annotated[str, Option(metavar="BUNDLE", help="The folder to write the bundle to.")]
Rerun = Annotated[bool, Option("--rerun", help="Record a new run even if nothing has changed.")]
Force = Annotated[
    bool, Option("--force", help="Replace the bundle at --out without checking that the new one is no worse.")
]
Examples = Annotated[
    int,
    Option(
        min=0,
        metavar="N",
        help="Copy this many typical training questions per expert into bundle.json, for `describe`.",
    ),
]
RowFormat = Annotated[Literal["table", "csv", "json"], Option(help="The output format.")]
Scorer = Annotated[
    str | None,
    Option(
        metavar="NAME|MODULE:FUNCTION",
        help=f"{', '.join(SCORERS)}, or your own function(sample, answer) that returns a number. "
        "MODULE can be a .py file. Default: chosen from the gold answers.",
    ),
]

BaseCopy = Annotated[
    str | None, Option(metavar="ID", help="Load the bundle's base model from here, such as a local copy.")
]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16"], Option(help="auto is bfloat16 on CUDA, else float32.")
]
Quantization = Annotated[
    Literal["none", "nf4"] | None,
    Option(help="How the model that generates is loaded. It changes no route. Default: as in training."),
]
MinConfidence = Annotated[
    float, Option(min=0, max=1, help="A prompt whose route has a lower confidence goes to the fallback.")
]
RouteTurns = Annotated[
    int | None,
    Option(
        "--route-turns",
        min=1,
        metavar="N",
        help="The most turns of the user that a chat's route depends on. Default: as in training.",
    ),
]
