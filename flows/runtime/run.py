"""One execution of a run: builds its stages, records them and publishes after each."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flows.runtime.report import finish_with_report
from router_core.settings import Settings
from storage.disk import explain_full_disk
from storage.locks import lock
from storage.runs import RunRecord
from storage.warehouse import publish
from storage.workspace import Workspace
from tasks.engine.builder import Builder
from tasks.engine.config import ComputeConfig
from tasks.engine.monitoring import forward_logs
from tasks.engine.step import Step, with_inputs
from tasks.engine.workers import Workers
from tasks.stages.partition.choices import Choice

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS = 300  # inside a stage, which may last days


class Execution:
    def __init__(self, workspace: Workspace, record: RunRecord, workers: Workers) -> None:
        self.workspace, self.record = workspace, record
        self.builder = Builder(workspace, workers, self._hear)
        self._unrecorded: list[tuple[Step, dict[str, Any]]] = []
        self._tasks: list[dict[str, Any]] = []
        self._published, self._changed = time.monotonic(), False

    def expect(self, goals: Iterable[Step], config: Settings | None = None) -> None:
        """Keep these steps and their inputs from `gc`, and record a config that has been settled further."""
        needs = [f"{step.stage}/{key}" for key, step in with_inputs(goals).items()]
        self.record.expect(needs, config.model_dump(mode="json") if config else None)

    def decide(self, choice: Choice) -> str:
        self.expect([choice])
        self.stage([(choice, {})])
        chosen = choice.load(self.workspace)
        logger.info("Chose %s %s: %s.", chosen["setting"], chosen["value"], chosen["reason"])
        return chosen["value"]

    def stage(self, results: Iterable[tuple[Step, dict[str, Any]]], keep_going: bool = False) -> None:
        """Build these steps, and show each in SQL under the given columns.

        A failure ends the run after this stage, or with `keep_going` after the last.
        """
        self._unrecorded = list(results)
        self.builder.build([step for step, _ in self._unrecorded])
        self._write_down()
        if not keep_going:
            self.builder.raise_failures()
        if self._changed:
            self._publish()

    def _hear(self, task: dict[str, Any]) -> None:
        """Work is written down at once: after a kill the next run could only call it cached."""
        self._tasks.append(task)
        if task["state"] != "cached":
            self._changed = True
            self._write_down()
            if time.monotonic() - self._published > _PUBLISH_SECONDS:
                self._publish()

    def _write_down(self) -> None:
        built = self.builder.has_built
        entries = [{"stage": s.stage, "key": s.key, **columns} for s, columns in self._unrecorded if built(s)]
        if entries or self._tasks:
            self.record.add_artifacts(entries, self._tasks)
        self._unrecorded, self._tasks = [result for result in self._unrecorded if not built(result[0])], []

    def _publish(self) -> None:
        publish(self.workspace)
        self._published, self._changed = time.monotonic(), False


@contextmanager
def execute(
    flow: str, name: str, config: Settings, location: str, compute: ComputeConfig
) -> Iterator[Execution]:
    """However the block ends, the record says so, and database and report hold every finished stage."""
    forward_logs()
    workspace = Workspace.create(location)
    record = RunRecord.new(workspace)
    with explain_full_disk(workspace), lock(workspace, record.run_id):
        with lock(workspace, "start"):
            record.start(flow, name, config.model_dump(mode="json"))
        try:
            with Workers(compute) as workers:
                yield (execution := Execution(workspace, record, workers))
                execution.builder.raise_failures()
        except BaseException as error:
            record.end("failed" if isinstance(error, Exception) else "interrupted", str(error) or None)
            raise
        else:
            record.end("completed")
            logger.info(
                "Done: %d built, %d cached.", *(execution.builder.outcomes[n] for n in ("built", "cached"))
            )
        finally:
            publish(workspace)
            if flow != "synthesize":
                finish_with_report(workspace, name)
