"""What a run leaves to read: its report, and its page in the Prefect UI."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flows.runtime.outage import ServerLost
from flows.runtime.run_page import refusals, show_run
from flows.runtime.states import complete_as
from storage.runs import RunRecord
from storage.warehouse import run_results
from storage.workspace import Workspace

logger = logging.getLogger(__name__)


def present_run(record: RunRecord) -> None:
    """For a run that has ended."""
    workspace, recorded, report = record.workspace, record.read(), None
    if recorded is None:
        return
    if recorded.run["flow"] != "synthesize":
        report = write_report(workspace, record.run_id, recorded.run["state"] == "completed")
    with _only_warning("The results could not be sent to Prefect (%s)."):
        show_run(recorded, workspace, report)
    if refused := refusals(recorded):  # even if nothing else could be shown
        complete_as(" ".join(refused), "Refused")


def write_report(workspace: Workspace, run_id: str, completed: bool) -> str | None:
    """Returns the path or URL of the run's own report. Only a completed run also replaces `report.html`."""
    location = None
    with _only_warning(f"The report could not be written (%s). Try `funnel-router report --run {run_id}`."):
        # Even importing the drawing libraries can fail.
        from storage.report.page import render_report, save_own_report, save_report

        with run_results(workspace, run_id) as results:
            page = render_report(results, workspace)
        location = save_own_report(page, workspace, run_id)
        logger.info("The report is %s", location)
        if completed:
            save_report(page, workspace)
    return location


@contextmanager
def _only_warning(message: str) -> Iterator[None]:
    """The results are already stored, so a failure to display them does not fail the run."""
    try:
        yield
    except ServerLost:
        pass  # the run has already warned of that
    except Exception as error:
        logger.warning(message, f"{type(error).__name__}: {error}")
