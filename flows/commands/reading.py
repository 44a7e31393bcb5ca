"""The flags that say how to read a data file, for every command that reads one."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, Literal

from typer import Option

from router_core.data.choices import Reading
from router_core.data.readers import ReaderName
from router_core.errors import InputError

# But for `column`, each is named as a source's config key.
_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "column": (list[str], "FIELD=NAME", "The file's column for a field; repeat it to join columns."),
    "answer_as": (Reading, None, "How multiple-choice answers name their option."),
    "encoding": (str, None, "Of a text file that is not UTF-8."),
    "delimiter": (str, None, "Of a CSV file."),
    "quoted": (bool, None, "Whether double quotes enclose cells."),
    "sheet": (str, None, "The one sheet of a workbook to read."),
    "turns": (Literal["last", "all"], None, "Which of a chat's exchanges are samples. Default: the last."),
    "max_bad_rows": (float, "SHARE", "Skip malformed rows, up to this share of all."),
    "reader": (ReaderName, None, "The public data set whose layout it has."),
}


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags. Those that were set reach it as `**reading`."""

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        reading = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
        command(**arguments, columns=_columns(reading.pop("column", [])), **reading)

    own = [p for p in signature(command).parameters.values() if p.kind != Parameter.VAR_KEYWORD]
    flags = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, Option(metavar=shape, help=text, rich_help_panel="Reading")],
        )
        for name, (kind, shape, text) in _FLAGS.items()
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
