"""`funnel-router sql`."""

from typing import Annotated

from typer import Argument

from flows.commands import options as opt
from flows.commands.output import PRINTERS


def sql(
    query: Annotated[str, Argument(help="DuckDB SQL; SHOW TABLES lists the views.")],
    workspace: opt.WorkspacePath = "workspace",
    format: opt.RowFormat = "table",
) -> None:
    """Query a workspace's results with SQL."""
    from storage import warehouse
    from storage.workspace import Workspace

    table = warehouse.query(Workspace.open(workspace), query)
    rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
    PRINTERS[format](table.column_names, rows)
