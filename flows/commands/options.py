"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

from flows.config import Until
from router_core.evaluation.scorers import SCORERS

Config = Annotated[str, Argument(help="A YAML file, or a preset: demo or paper.")]
BundlePath = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's folder, or its id on the Hub.")]
DataFile = Annotated[
    str, Argument(metavar="FILE", help="A data file, a folder, a glob pattern, or a Hub data set's id.")
]
DataFiles = Annotated[
    list[str],
    Argument(metavar="FILE", help="Data files, folders, glob patterns or Hub data sets. Or one YAML config."),
]
BaseModel = Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a local folder.")]

WorkspacePath = Annotated[str, Option(metavar="DIR", help="The folder or URL for artifacts and results.")]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, such as seed=1. Can be repeated. docs/reference.md lists them.",
    ),
]
StopAt = Annotated[Until | None, Option(help="Stop after clustering. A trunk is trained, but no expert.")]
Run = Annotated[str | None, Option(metavar="NAME|ID", help="The run. Default: the one that started last.")]
Out = Annotated[str, Option(metavar="BUNDLE", help="The folder to write the bundle to.")]
Rerun = Annotated[bool, Option("--rerun", help="Record a new run even if nothing has changed.")]
Force = Annotated[bool, Option("--force", help="Replace the bundle at --out without the quality check.")]
Time = Annotated[
    str | None,
    Option(
        metavar="DURATION",
        help="The most time for `train` to spend, such as 30m or 2h. A later run with more time goes on.",
    ),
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
        metavar="NAME",
        help=f"Score all rows with one of {', '.join(SCORERS)}, or with your own FILE.py:function. "
        "Default: chosen from the gold answers.",
    ),
]

BaseCopy = Annotated[
    str | None, Option(metavar="ID", help="Load the bundle's base model from here, such as a local copy.")
]
Device = Annotated[str, Option(help="Where the model runs: auto, cpu, mps, cuda or cuda:N.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16"],
    Option(help="The model's precision. auto is bfloat16 where the hardware has it, and float32 elsewhere."),
]
Quantization = Annotated[
    Literal["none", "nf4"] | None,
    Option(help="How the model that generates is loaded. It changes no route. Default: as in training."),
]
MinConfidence = Annotated[
    float,
    Option(min=0, max=1, metavar="P", help="Send a prompt to the fallback if its confidence is below this."),
]
RouteTurns = Annotated[
    int | None,
    Option(
        "--route-turns",
        min=1,
        metavar="N",
        help="Route a chat by at most this many of the user's turns. Default: as in training.",
    ),
]
Engine = Annotated[
    Literal["transformers", "vllm"] | None,
    Option(help="What generates the replies. Default: transformers, in this process."),
]
Upstream = Annotated[
    str | None,
    Option(metavar="URL", help="Only route here, and generate on the vLLM server at this URL."),
]
MaxReplyTokens = Annotated[int, Option(min=1, help="The most tokens in a reply.")]
VllmExecutable = Annotated[
    str, Option(metavar="PATH", envvar="FUNNEL_ROUTER_VLLM", help="The `vllm` command to start.")
]
VllmArguments = Annotated[
    list[str] | None, Option(help="An extra argument for `vllm serve`. Can be repeated.")
]
