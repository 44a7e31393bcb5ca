"""Options that several commands share."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from flows.config import Until
from router_core.data.choices import Reading
from router_core.data.readers import ReaderName
from router_core.errors import InputError

Config = Annotated[str, Argument(help="A YAML file, or a preset's name.")]
BundlePath = Annotated[str, Argument(metavar="BUNDLE", help="A bundle's folder.")]
DataFile = Annotated[str, Argument(help="A .jsonl, .json, .csv, .tsv or .parquet file, or a folder of them.")]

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

Columns = Annotated[
    list[str] | None,
    Option(metavar="FIELD=NAME", help="The file's column for a field; repeat it to join columns."),
]
Reader = Annotated[ReaderName | None, Option(help="The public data set whose layout it has.")]
AnswerAs = Annotated[Reading | None, Option(help="How multiple-choice answers name their option.")]
Encoding = Annotated[str | None, Option(help="Of a text file that is not UTF-8.")]
Delimiter = Annotated[str | None, Option(help="Of a CSV file.")]
Quoted = Annotated[bool | None, Option(help="Whether double quotes enclose cells.")]


def source_options(
    column: list[str] | None,
    answer_as: str | None,
    encoding: str | None,
    delimiter: str | None,
    quoted: bool | None,
    reader: str | None,
) -> dict[str, Any]:
    """The reading flags as a source's config keys."""
    columns: dict[str, list[str]] = {}
    for mapping in column or ():
        field, equals, name = mapping.partition("=")
        if not equals:
            raise InputError(f"--column {mapping} must look like question=Prompt.")
        columns.setdefault(field, []).extend([name] if name else [])
    options = {
        "columns": columns,
        "answer_as": answer_as,
        "encoding": encoding,
        "delimiter": delimiter,
        "quoted": quoted,
        "reader": reader,
    }
    return {name: value for name, value in options.items() if value is not None}
