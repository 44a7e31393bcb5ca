"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

from flows.config import Until

Config = Annotated[str, Argument(help="A YAML file, or a preset's name.")]
BundlePath = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's folder.")]
DataFile = Annotated[str, Argument(help="A data file, a folder or pattern of them, or a Hub id.")]
DataFiles = Annotated[list[str], Argument(help="Data files, folders, patterns or Hub ids; each is a source.")]
BaseModel = Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a local folder.")]

WorkspacePath = Annotated[str, Option(metavar="DIR", help="The folder or URL for artifacts and results.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting: partition.k=4.")
]
StopAt = Annotated[Until | None, Option(help="Stop before any LoRA training.")]
Run = Annotated[str | None, Option(help="The study's name. Default: the one that started last.")]
Out = Annotated[str, Option(metavar="BUNDLE", help="The folder to write the bundle to.")]
Examples = Annotated[int, Option(min=0, help="Training questions to copy into the bundle, for each expert.")]
RowFormat = Literal["table", "csv", "json"]

BaseCopy = Annotated[
    str | None, Option(metavar="ID", help="A copy of the base model, such as a local folder.")
]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Dtype = Literal["auto", "float32", "bfloat16"]
