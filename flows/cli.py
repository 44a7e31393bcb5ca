"""The `funnel-router` command. Results go to stdout, progress to stderr. Heavy imports wait until needed."""

import io
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from flows.config import Until
from flows.config_file import load_config
from flows.console import quiet_prefect, set_up_logging, warnings_only
from flows.output import Rows, json_text, print_csv, print_json, print_table
from router_core import InputError, read_samples

app = typer.Typer(
    help="Turn question/answer data into routed LoRA topic experts on one base model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

WorkspaceOption = Annotated[
    str, typer.Option(metavar="DIR", help="The folder or URL for artifacts and results.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting: partition.k=[4,8]."),
]

_SUMMARIES = {
    "clusters": "What each cluster holds (shares of 10% or more)",
    "partitions": "Do the clusters follow topic or language? (test split)",
    "scores": "Scores (test split)",
}


@app.command()
def demo(workspace: WorkspaceOption = "workspace", overrides: SetOption = None) -> None:
    """Run a small study on built-in, model-written data. Needs no key, server or GPU."""
    _run_study("demo", overrides or [], workspace, None, ["clusters", "partitions", "scores"])


@app.command()
def study(
    config: Annotated[str, typer.Argument(help="A YAML file, or a preset's name.")],
    workspace: WorkspaceOption = "workspace",
    until: Annotated[Until | None, typer.Option(help="Stop before any LoRA training.")] = None,
    overrides: SetOption = None,
) -> None:
    """Cluster the data, train an expert a cluster, and score the experts against baselines."""
    _run_study(config, overrides or [], workspace, until, ["partitions", "scores"])


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL; SHOW TABLES lists the views.")],
    workspace: WorkspaceOption = "workspace",
    format: Literal["table", "csv", "json"] = "table",
) -> None:
    """Query a workspace's results."""
    {"table": print_table, "csv": print_csv, "json": print_json}[format](*_query(workspace, query))


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(help="A .jsonl, .json, .csv, .tsv or .parquet file.")],
    format: Literal["table", "jsonl"] = "table",
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=NAME", help="The file's column for a field; repeat it to join columns."),
    ] = None,
    answer_as: Annotated[
        Literal["text", "label", "index0", "index1"] | None,
        typer.Option(help="How multiple-choice answers name their option."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="Of a text file that is not UTF-8.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="Of a CSV file.")] = None,
    quoted: Annotated[bool | None, typer.Option(help="Whether double quotes enclose cells.")] = None,
) -> None:
    """Print a file's samples as a study reads them."""
    columns: dict[str, list[str]] = {}
    for mapping in column or ():
        field, equals, name = mapping.partition("=")
        if not equals:
            raise InputError(f"--column {mapping} must look like question=Prompt.")
        columns.setdefault(field, []).extend([name] if name else [])
    options = {"answer_as": answer_as, "encoding": encoding, "delimiter": delimiter, "quoted": quoted}
    given = {name: value for name, value in options.items() if value is not None}
    samples = [asdict(sample) for sample in read_samples(file, columns=columns, **given)]
    if format == "jsonl":
        for sample in samples:
            print(json_text({field: value for field, value in sample.items() if value}))
    else:
        filled = [field for field in samples[0] if any(sample[field] for sample in samples)]
        shown = [[sample[field] or None for field in filled] for sample in samples[:20]]
        print_table(filled, shown)
        print(f"{len(shown)} of {len(samples)} samples; --format jsonl prints them all.", file=sys.stderr)


def _run_study(
    source: str, overrides: Sequence[str], workspace: str, until: Until | None, summaries: Sequence[str]
) -> None:
    from storage.workspace import Workspace

    config = load_config(source, overrides)
    Workspace.at(workspace)

    from flows.preflight import plan_study

    with warnings_only():  # the flow plans again; here a fault is named before a server has started
        plan_study(config, until)

    from flows.server import prefect_server
    from flows.study import study as study_flow
    from storage.warehouse import read_sql

    quiet_prefect()
    with prefect_server():
        study_flow(config, workspace, until)
    for name in summaries:
        columns, rows = _query(workspace, read_sql(f"summary_{name}"), [config.name])
        if rows:
            print_table(columns, rows, _SUMMARIES[name])


def _query(workspace: str, text: str, parameters: Sequence[Any] = ()) -> tuple[list[str], Rows]:
    from storage.warehouse import query
    from storage.workspace import Workspace

    table = query(Workspace.open(workspace), text, parameters)
    return table.column_names, list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def main() -> None:
    set_up_logging()
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    try:
        app()
    except InputError as error:
        sys.exit(f"Error: {error}")
