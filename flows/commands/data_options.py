"""The flags that say how to read a data file, for every command that reads one."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, get_args

from typer import Option

from router_core.data.choices import Reading
from router_core.data.fields import Turns
from router_core.data.readers import ReaderName
from router_core.data.unpacking import MAX_UNPACKED_MB
from router_core.errors import InputError

# Except for `column`, each flag has the name of a source's config key.
FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "column": (
        list[str],
        "FIELD=NAME",
        "Which column holds a field, such as question=Prompt. Fields include question, answer, choices, "
        "messages, context, language and topic. Repeat it to join several columns. Leave out the name, as "
        "in context=, to ignore a column.",
    ),
    "answer_as": (
        Reading,
        None,
        "How a multiple-choice answer names its option: by its text, its letter (label), or its number "
        "counted from 0 or from 1.",
    ),
    "encoding": (str, None, "The encoding of a text file that is not UTF-8."),
    "delimiter": (str, None, "The delimiter of a CSV file."),
    "quoted": (bool, None, "Whether double quotes enclose cells."),
    "sheet": (str, None, "Read only this sheet of a workbook."),
    "turns": (
        Turns,
        None,
        "Which assistant turns of a chat to learn: all, the replies to a user, or the last such reply. "
        "Default: all.",
    ),
    "unwrap": (
        bool,
        None,
        "Whether to take texts out of lists, objects, end tokens and escapes. Default: inferred.",
    ),
    "max_bad_rows": (
        float,
        "SHARE",
        "Skip malformed rows, up to this share (0 to 1) of all rows. Default: 0.",
    ),
    "max_unpacked_mb": (
        int,
        "MB",
        f"How much zip, Excel and Parquet files may unpack to. Default: {MAX_UNPACKED_MB}.",
    ),
    "reader": (
        ReaderName,
        "NAME",
        f"Read the file as this public data set: {', '.join(get_args(ReaderName))}.",
    ),
}


def reads_prompts(command: Callable[..., None]) -> Callable[..., None]:
    """As `reads_data`, without the flags that are about what to learn."""
    return reads_data(command, without=("answer_as", "turns", "max_bad_rows"))


def reads_data(command: Callable[..., None], without: tuple[str, ...] = ()) -> Callable[..., None]:
    """Add the flags to a command. It receives those that were set as `**reading`."""

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        reading = {name: value for name in FLAGS if (value := arguments.pop(name, None)) is not None}
        command(**arguments, columns=_columns(reading.pop("column", [])), **reading)

    own = [p for p in signature(command).parameters.values() if p.kind != Parameter.VAR_KEYWORD]
    flags = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, Option(metavar=shape, help=text, rich_help_panel="Reading the data")
            ],
        )
        for name, (kind, shape, text) in FLAGS.items()
        if name not in without
    ]
    with_flags.__signature__ = signature(command).replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return with_flags


def _columns(mappings: list[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for mapping in mappings:
        field, equals, name = mapping.partition("=")
        if not equals:
            raise InputError(f"--column {mapping} must look like question=Prompt.")
        columns.setdefault(field, []).extend([name] if name else [])
    return columns
