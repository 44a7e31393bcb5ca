"""What a run leaves to read: its report, and its main tables in the Prefect UI."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.artifacts import create_table_artifact

from flows.runtime.outage import ServerLost
from storage.warehouse import SUMMARIES, run_results
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

_UI_TABLES = ("partitions", "scores", "latency")  # none has text from the data, which the UI might render


def write_run_report(workspace: Workspace, run_id: str, completed: bool) -> None:
    """Every run gets its own report. Only a completed run also replaces `report.html`."""
    with _only_warning(f"The report could not be written (%s). Try `funnel-router report --run {run_id}`."):
        # Even importing the drawing libraries can fail.
        from storage.report.page import render_report, save_own_report, save_report

        with run_results(workspace, run_id) as results:
            page = render_report(results, workspace)
        logger.info("The report is %s", save_own_report(page, workspace, run_id))
        if completed:
            save_report(page, workspace)

    with (
        _only_warning("The tables could not be sent to Prefect (%s)."),
        run_results(workspace, run_id) as results,
    ):
        for name in _UI_TABLES:
            if rows := results.rows(f"summary_{name}"):
                create_table_artifact(rows, key=f"funnel-router-{name}", description=SUMMARIES[name])


@contextmanager
def _only_warning(message: str) -> Iterator[None]:
    """The results are already stored, so a failure to display them does not fail the run."""
    try:
        yield
    except ServerLost:
        pass  # the run has already warned of that
    except Exception as error:
        logger.warning(message, f"{type(error).__name__}: {error}")
