"""What the commands that run a flow share."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from flows.commands.console import quiet_prefect, warnings_only
from flows.commands.looking import fetch
from flows.commands.output import print_table
from flows.config import StudyConfig


def import_flows() -> None:
    """The libraries make millions of lasting objects, and the collector would walk them over and over."""
    gc.disable()
    try:
        import_module("flows.train")
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def orchestrated(workspace: str, check: Callable[[], object]) -> Iterator[None]:
    """A flow checks its input itself; checking here too names a fault before a server has started."""
    from storage.workspace import Workspace

    Workspace.at(workspace)
    with warnings_only():
        check()

    from flows.runtime.server import prefect_server

    quiet_prefect()
    with prefect_server():
        yield


def summarise(config: StudyConfig, workspace: str, *names: str) -> None:
    from storage.warehouse import SUMMARIES, read_sql

    for name in names:
        columns, rows = fetch(workspace, read_sql(f"summary_{name}"), [config.name])
        if rows:
            print_table(columns, rows, SUMMARIES[name])
