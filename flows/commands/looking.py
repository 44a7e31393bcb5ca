"""Commands that only look: at a data file, and at results."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.output import PRINTERS, Rows, json_text, print_records, print_table
from flows.commands.reading import reads_data
from router_core import read_samples


@reads_data
def inspect(
    file: opt.DataFile,
    format: Literal["table", "jsonl"] = "table",
    **reading: Any,
) -> None:
    """Print a file's samples as a study reads them."""
    samples = [asdict(sample) for sample in read_samples(file, **reading)]
    if format == "jsonl":
        for sample in samples:
            print(json_text({field: value for field, value in sample.items() if value}))
    else:
        filled = [field for field in samples[0] if any(sample[field] for sample in samples)]
        shown = [[sample[field] or None for field in filled] for sample in samples[:20]]
        print_table(filled, shown)
        print(f"{len(shown)} of {len(samples)} samples; --format jsonl prints them all.", file=sys.stderr)


def sql(
    query: Annotated[str, Argument(help="DuckDB SQL; SHOW TABLES lists the views.")],
    workspace: opt.WorkspacePath = "workspace",
    format: opt.RowFormat = "table",
) -> None:
    """Query a workspace's results."""
    PRINTERS[format](*fetch(workspace, query))


def report(
    workspace: opt.WorkspacePath = "workspace",
    run: opt.Run = None,
    svg: Annotated[Path | None, Option(metavar="DIR", help="Also write each figure there.")] = None,
) -> None:
    """Write a run's findings, tables and figures to report.html in the workspace."""
    from storage.report.page import write_figures, write_report
    from storage.warehouse import RunResults, connect
    from storage.workspace import Workspace

    space = Workspace.open(workspace)
    with connect(space) as database:
        results = RunResults.of(database, run)
        print(write_report(results, space), *(write_figures(results, svg) if svg else ()), sep="\n")


def agreement(
    labels: Annotated[str, Argument(help="A data file with `topic`, and `sample_id` or `question`.")],
    workspace: opt.WorkspacePath = "workspace",
    run: opt.Run = None,
    format: opt.RowFormat = "table",
) -> None:
    """Compare a run's topic tags with a file of labels."""
    from router_core.evaluation.agreement import tag_agreement
    from storage.warehouse import RunResults, connect
    from storage.workspace import Workspace

    with connect(Workspace.open(workspace)) as database:
        rows = tag_agreement(labels, RunResults.of(database, run).rows("tagged_samples"))
    print_records(format, rows)


def fetch(workspace: str, text: str, parameters: Sequence[Any] = ()) -> tuple[list[str], Rows]:
    from storage.warehouse import query
    from storage.workspace import Workspace

    table = query(Workspace.open(workspace), text, parameters)
    return table.column_names, list(zip(*(column.to_pylist() for column in table.columns), strict=True))
