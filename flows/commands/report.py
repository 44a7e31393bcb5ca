"""`funnel-router report`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from flows.commands import options as opt

logger = logging.getLogger(__name__)


def report(
    workspace: opt.WorkspacePath = "workspace",
    run: opt.Run = None,
    svg: Annotated[
        Path | None, Option(metavar="DIR", help="Also write each figure as an SVG file into this folder.")
    ] = None,
    rows: Annotated[
        bool,
        Option(help="Include the test rows and the map's questions. Leave them out to share the report."),
    ] = True,
) -> None:
    """Write a run's findings, tables and figures to report.html in the workspace."""
    from storage.report.page import render_report, save_own_report, save_report, write_figures
    from storage.warehouse import run_results
    from storage.workspace import Workspace

    space = Workspace.open(workspace)
    with run_results(space, run) as results:
        page = render_report(results, space, rows)
        print(save_report(page, space))
        if run == results.run_id and rows:
            own = save_own_report(page, space, results.run_id)
            logger.info("This shows only the rows that `gc` has kept. The run's own report is %s", own)
        for path in write_figures(results, svg, rows) if svg else ():
            print(path)
