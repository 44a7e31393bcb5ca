"""One run of a flow. It builds steps, records them, and publishes the results to DuckDB."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from flows.runtime.flow import complete_as, typed_name
from flows.runtime.form_words import for_its_reader
from flows.runtime.outage import ServerLost
from flows.runtime.run_page import refusals, show_run
from router_core.backbone.model import release_backbone
from storage.locks import lock
from storage.runs import RunRecord, all_runs
from storage.warehouse import publish, run_results
from storage.workspace import Workspace, explain_full_disk
from tasks.engine.builder import Builder
from tasks.engine.config import ComputeConfig
from tasks.engine.step import Columns, Step, with_inputs
from tasks.engine.workers import Workers
from tasks.stages.partition.choices import Choice

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS = 300  # within one stage, which may last for days


class Run:
    def __init__(self, workspace: Workspace, record: RunRecord, workers: Workers) -> None:
        self.workspace, self.id, self._record = workspace, record.run_id, record
        self.builder = Builder(workspace, workers, self._on_task_end)
        self._unrecorded: list[tuple[Step, Columns]] = []
        self._tasks: list[dict[str, Any]] = []
        self._published, self._changed = time.monotonic(), False

    def record_plan(self, goals: Iterable[Step], config: dict[str, Any] | None = None) -> None:
        """`gc` then keeps these steps and their inputs, even if the run stops before it reaches them."""
        needed = (
            kept for step in with_inputs(goals).values() for kept in (step, step.shares_checkpoint_with)
        )
        self._record.expect([*dict.fromkeys(f"{step.stage}/{step.key}" for step in needed)], config)

    def record_written(self, about: dict[str, Any]) -> None:
        self._record.add_written(about)

    def note(self, kind: str, text: str) -> None:
        """Keep a finding for the summary, the report and the Prefect UI."""
        self._record.add_note(kind, text)

    def decide(self, choice: Choice) -> str:
        """Run a choice now, and return the value that it picks."""
        self.record_plan([choice])
        self.build([choice])
        chosen = choice.load(self.workspace)
        logger.info("Chose %s %s: %s.", chosen["setting"], chosen["value"], chosen["reason"])
        return chosen["value"]

    def build(self, steps: Iterable[Step | tuple[Step, Columns]], keep_going: bool = False) -> None:
        """Build these steps in parallel, and show their rows in SQL, under the columns that are given.

        If one fails, the others still finish. The run then ends, unless `keep_going` defers that.
        """
        self._unrecorded = [(step, {}) if isinstance(step, Step) else step for step in steps]
        self.builder.build([step for step, _ in self._unrecorded])
        self._record_finished()
        if not keep_going:
            self.builder.raise_failures()
        if self._changed:
            self._publish()

    def build_aside(self, steps: Iterable[Step]) -> None:
        """Build steps whose rows SQL does not show."""
        self.builder.build(list(steps))
        self.builder.raise_failures()

    def _on_task_end(self, task: dict[str, Any]) -> None:
        """Record new work at once. After a crash, the next run could only record it as cached."""
        self._tasks.append(task)
        if task["state"] != "cached":
            self._changed = True
            self._record_finished()
            if time.monotonic() - self._published > _PUBLISH_SECONDS:
                self._publish()

    def _record_finished(self) -> None:
        built = self.builder.has_built
        entries = [{"stage": s.stage, "key": s.key, **columns} for s, columns in self._unrecorded if built(s)]
        if entries or self._tasks:
            self._record.add_artifacts(entries, self._tasks)
        self._unrecorded, self._tasks = [result for result in self._unrecorded if not built(result[0])], []

    def _publish(self) -> None:
        publish(self.workspace)
        self._published, self._changed = time.monotonic(), False


@contextmanager
def start_run(
    flow: str,
    name: str,
    config: dict[str, Any],
    location: str,
    compute: ComputeConfig,
    out: str | None = None,
) -> Iterator[Run]:
    """However the block ends, the record says how, and the database and report hold all finished work.

    `out` is the folder of the bundle that the run writes, if it writes one.
    """
    workspace, bundle = Workspace.create(location), out and str(Path(out).resolve())
    record = RunRecord.new(workspace)

    def end(state: str, error: str | None = None) -> None:
        record.end(state, error)
        publish(workspace)
        present_run(record)

    with explain_full_disk(workspace), lock(workspace, record.run_id):
        with lock(workspace, "start"):
            _warn_of_shared_name(workspace, flow, name, bundle)
            record.start(flow, name, config, bundle, typed_name())
        logger.info("Started the run %r with the id %s.", name, record.run_id)
        try:
            with Workers(compute) as workers, closing((run := Run(workspace, record, workers)).builder.bar):
                yield run
                run.builder.raise_failures()
        except BaseException as error:
            with suppress(Exception):  # a second failure, as on a full disk, must not hide the first
                end("failed" if isinstance(error, Exception) else "interrupted", str(error) or None)
            raise
        finally:
            release_backbone()  # the caller may go on to load the bundle
        outcomes = run.builder.outcomes
        logger.info("Done: %d built, %d cached.", outcomes["built"], outcomes["cached"])
        end("completed")


def _warn_of_shared_name(workspace: Workspace, flow: str, name: str, bundle: str | None) -> None:
    """The main SQL views show one run per name, so say when this run hides one that did another job."""
    earlier = [
        found for found in all_runs(workspace) if (found.run["run"], found.run["flow"]) == (name, flow)
    ]
    if earlier and earlier[-1].stands_apart and earlier[-1].run["bundle"] != bundle:
        logger.warning(
            "The run %s is also named %r, and the main SQL views will show this run in its place. It keeps "
            "its report, its artifacts and its rows in the `history` views. To see both, set `name`.",
            earlier[-1].run["run_id"],
            name,
        )


def present_run(record: RunRecord) -> None:
    """Leave what there is to read of a run that has ended: its report, and its page in the Prefect UI."""
    workspace, recorded, report = record.workspace, record.read(), None
    if recorded is None:
        return
    if recorded.run["flow"] != "synthesize":
        report = write_report(workspace, record.run_id, recorded.run["state"] == "completed")
    with _only_warning("The results could not be sent to Prefect (%s)."):
        show_run(recorded, workspace, report)
    if refused := refusals(recorded):  # even if nothing else could be shown
        complete_as(for_its_reader(" ".join(refused)), "Refused")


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
