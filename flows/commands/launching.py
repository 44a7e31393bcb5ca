"""What the commands that run a flow have in common."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from flows.commands.console import hiding_logs, loading_libraries, quiet_prefect
from flows.config import TrainConfig


def import_flows() -> None:
    with loading_libraries():
        import_module("flows.train")


@contextmanager
def launching(workspace: str, check: Callable[[], object]) -> Iterator[None]:
    """Run `check`, then start Prefect. The flow checks its input too, but only once the server is up."""
    from storage.workspace import Workspace

    Workspace.at(workspace)
    with hiding_logs(logging.WARNING):  # the flow logs the same
        check()

    from flows.runtime.server import prefect_server

    quiet_prefect()
    with prefect_server():
        yield


def train_bundle(config: TrainConfig, out: str, workspace: str, examples: int = 0) -> str:
    """Returns the run's id."""
    import_flows()
    from flows.train import plan_training, train

    with launching(workspace, lambda: plan_training(config, out, workspace)):
        return train(config, out, workspace, examples)


def run_name(command: str, out: str) -> str:
    return f"{command}-{Path(out).resolve().name}"


def with_scorer(overrides: list[str] | None, scorer: str | None) -> list[str]:
    """`--scorer X` is short for `--set scorer=X`."""
    return [
        *(overrides or []),
        *([] if scorer is None else [f"scorer={json.dumps(scorer, ensure_ascii=False)}"]),
    ]
