"""What a run leaves to read: the report, and its main tables in the Prefect UI."""

import logging

from prefect.artifacts import create_table_artifact

from storage.report.page import write_report
from storage.warehouse import SUMMARIES, RunResults, connect
from storage.workspace import Workspace

logger = logging.getLogger(__name__)


def finish_with_report(workspace: Workspace, run: str) -> None:
    with connect(workspace) as database:
        results = RunResults(database, run)
        logger.info("The report is %s", write_report(results, workspace))
        for name in ("partitions", "scores", "latency"):  # none holds a user's text, which the UI may render
            if rows := results.rows(f"summary_{name}"):
                create_table_artifact(rows, key=f"funnel-router-{name}", description=SUMMARIES[name])
