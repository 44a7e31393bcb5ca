"""Find and delete what no current run needs. Reports and an endpoint's replies are always kept."""

from collections.abc import Iterator
from dataclasses import dataclass

from router_core.errors import InputError
from storage.artifacts import Artifact
from storage.locks import lock
from storage.runs import all_runs, current_runs
from storage.shards import STAGE as SHARDS
from storage.shards import Shards
from storage.warehouse import publish
from storage.workspace import Workspace


@dataclass(frozen=True)
class Garbage:
    kind: str
    name: str
    size: int


def collect(workspace: Workspace, states: bool, delete: bool) -> list[Garbage]:
    """With `states`, all hidden states count too. They are recomputed when a later step needs them."""
    if not delete:
        return list(_find(workspace, states))
    with lock(workspace, "start"):  # no run begins meanwhile
        _refuse_if_unsafe(workspace)
        found = list(_find(workspace, states))
        for garbage in found:
            workspace.fs.rm(workspace.path(garbage.name), recursive=True)
        publish(workspace)
    return found


def _refuse_if_unsafe(workspace: Workspace) -> None:
    """The record of a killed run still says `running`, so the run's lock is what tells the two apart."""
    records, current = all_runs(workspace), current_runs(workspace)
    for run_id in set(workspace.names_in("runs")) - {found.run["run_id"] for found in records}:
        if workspace.names_in(f"runs/{run_id}"):
            raise InputError(
                f"{workspace.path(f'runs/{run_id}')} is damaged, so what it needs is unknown. Run it again, "
                "and remove that folder."
            )
    for found in records:
        if found.run["state"] == "running" or found in current:  # one that has ended may still be publishing
            try:
                with lock(workspace, found.run["run_id"], wait=False):
                    pass
            except TimeoutError:
                raise InputError(f"{found.run['run']!r} is running. Try again when it has ended.") from None


def _find(workspace: Workspace, states: bool) -> Iterator[Garbage]:
    current = current_runs(workspace)
    needs = {name for found in current for name in found.needs}
    needs |= {f"{entry['stage']}/{entry['key']}" for found in current for entry in found.artifacts}
    for stage, key in [name.split("/") for name in needs]:
        if stage == "states" and not states and (index := Artifact(workspace, stage, key)).is_intact():
            needs |= {f"{SHARDS}/{shard['key']}" for shard in Shards(index).listed}
    keys = {name.split("/")[1] for name in needs}

    unneeded = [
        (stage, f"artifacts/{stage}/{key}")
        for stage in workspace.names_in("artifacts")
        for key in workspace.names_in(f"artifacts/{stage}")
        if f"{stage}/{key}" not in needs
    ]
    checkpoints = [name for name in workspace.names_in("checkpoints") if name.partition("-")[0] not in keys]
    unneeded += [("checkpoints", f"checkpoints/{name}") for name in checkpoints]
    unneeded += [("scratch", f"scratch/{name}") for name in workspace.names_in("scratch")]
    for kind, name in unneeded:
        yield Garbage(kind, name, workspace.fs.du(workspace.path(name)))
