"""Commands that only look: at a data file, and at results."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Argument

from flows.commands import options as opt
from flows.commands.output import PRINTERS, Rows, json_text, print_table
from router_core import read_samples


def inspect(
    file: opt.DataFile,
    format: Literal["table", "jsonl"] = "table",
    column: opt.Columns = None,
    answer_as: opt.AnswerAs = None,
    encoding: opt.Encoding = None,
    delimiter: opt.Delimiter = None,
    quoted: opt.Quoted = None,
) -> None:
    """Print a file's samples as a study reads them."""
    options = opt.source_options(column, answer_as, encoding, delimiter, quoted)
    samples = [asdict(sample) for sample in read_samples(file, **options)]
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


def fetch(workspace: str, text: str, parameters: Sequence[Any] = ()) -> tuple[list[str], Rows]:
    from storage.warehouse import query
    from storage.workspace import Workspace

    table = query(Workspace.open(workspace), text, parameters)
    return table.column_names, list(zip(*(column.to_pylist() for column in table.columns), strict=True))
