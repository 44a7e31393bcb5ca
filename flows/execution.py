"""One execution of a run: builds its stages, records them and publishes after each."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flows.reporting import finish_with_report
from router_core.settings import Settings
from storage.runs import RunRecord
from storage.warehouse import publish
from storage.workspace import Workspace
from tasks.cache import Builder
from tasks.step import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    workspace: Workspace
    record: RunRecord
    builder: Builder

    def stage(self, results: Iterable[tuple[Step, dict[str, Any]]]) -> None:
        """Build these steps, and show each in SQL under the given columns."""
        results = list(results)
        if results:
            self.builder.build(step for step, _ in results)
            self.record.add_artifacts([{"stage": s.stage, "key": s.key, **columns} for s, columns in results])
            publish(self.workspace)


@contextmanager
def execute(flow: str, name: str, config: Settings, location: str) -> Iterator[Execution]:
    """However the block ends, the record says so, and database and report hold every finished stage."""
    workspace = Workspace.create(location)
    builder = Builder(workspace)
    record = RunRecord.start(workspace, flow, name, config.model_dump(mode="json"))
    try:
        yield Execution(workspace, record, builder)
    except BaseException as error:
        record.end("failed" if isinstance(error, Exception) else "interrupted", str(error) or None)
        raise
    else:
        record.end("completed")
        logger.info("Done: %d built, %d cached.", builder.outcomes["built"], builder.outcomes["cached"])
    finally:
        publish(workspace)
        if flow != "synthesize":
            finish_with_report(workspace, name)
