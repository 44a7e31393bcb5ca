"""What the commands that run a flow have in common."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from time import time as now
from typing import TypeVar

from typer import Exit

from flows.commands.console import holding_logs, loading_libraries
from flows.config import TrainConfig
from router_core.loggers import quiet_prefect

T = TypeVar("T")
WORSE = 3  # the exit status for a bundle that is clearly worse. An error gives 1, and a bad flag 2.


def import_flows() -> None:
    with loading_libraries():
        import_module("flows.train")


@contextmanager
def launching(workspace: str, check: Callable[[], object]) -> Iterator[None]:
    """Run `check`, then start Prefect. The flow checks its input too, but only once the server is up."""
    _check(workspace, check)
    with _quiet_server():
        yield


def _check(workspace: str, check: Callable[[], T]) -> tuple[T, list[logging.LogRecord]]:
    """Its logs are held back, because the flow logs the same."""
    from storage.workspace import Workspace

    Workspace.at(workspace)
    with holding_logs() as held:
        return check(), held


@contextmanager
def _quiet_server() -> Iterator[None]:
    from flows.runtime.server import prefect_server

    quiet_prefect()
    with prefect_server():
        yield


def train_bundle(
    config: TrainConfig,
    out: str,
    workspace: str,
    examples: int = 0,
    rerun: bool = False,
    from_bundle: str | None = None,
    force: bool = False,
    time: str | None = None,
) -> str:
    """Returns the id of the new run, or of the earlier one if nothing has changed since."""
    started = now()
    import_flows()
    from flows.planning.plan import Plan
    from flows.train import plan_training, train
    from flows.unchanged import unchanged_run
    from tasks.engine.run_bar import counting_from

    def check() -> str | None:
        plan = plan_training(config, out, workspace, from_bundle, force, time)
        return unchanged_run(plan, out, workspace, examples) if isinstance(plan, Plan) and not rerun else None

    earlier, held = _check(workspace, check)
    if earlier:
        for record in held:
            logging.getLogger(record.name).handle(record)
        return earlier
    with counting_from(started), _quiet_server():
        return train(config, out, workspace, examples, from_bundle, force, time)


def exit_if_refused(workspace: str, run_id: str) -> None:
    from flows.quality_check import REFUSED
    from storage.runs import RunRecord
    from storage.workspace import Workspace

    recorded = RunRecord(Workspace.open(workspace), run_id).read()
    if recorded and any(note["kind"] == REFUSED for note in recorded.notes):
        raise Exit(WORSE)


def run_name(command: str, out: str) -> str:
    return f"{command}-{Path(out).resolve().name}"


def with_scorer(overrides: list[str] | None, scorer: str | None) -> list[str]:
    """`--scorer X` is short for `--set scorer=X`."""
    return [
        *(overrides or []),
        *([] if scorer is None else [f"scorer={json.dumps(scorer, ensure_ascii=False)}"]),
    ]
