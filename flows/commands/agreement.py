"""`funnel-router agreement`."""

from typing import Annotated

from typer import Argument

from flows.commands import options as opt
from flows.commands.output import print_records


def agreement(
    labels: Annotated[str, Argument(help="A data file with `topic`, and `sample_id` or `question`.")],
    workspace: opt.WorkspacePath = "workspace",
    run: opt.Run = None,
    format: opt.RowFormat = "table",
) -> None:
    """Check the topics that a run gave its samples against a file of your own topic labels."""
    from router_core.evaluation.agreement import tag_agreement
    from storage.warehouse import run_results
    from storage.workspace import Workspace

    with run_results(Workspace.open(workspace), run) as results:
        rows = tag_agreement(labels, results.rows("tagged_samples"))
    print_records(format, rows)
