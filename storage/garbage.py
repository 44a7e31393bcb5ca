"""Find and delete what no current run needs. Reports and an endpoint's replies are always kept.

A workspace may hold its user's files too. So a path is garbage only if it is provably ours, and no symbolic
link leads to it.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from router_core.errors import InputError
from storage.artifacts import Artifact
from storage.locks import lock
from storage.runs import RecordedRun, all_runs, run_ids
from storage.shards import STAGE as SHARDS
from storage.shards import Shards
from storage.warehouse import publish
from storage.workspace import SCRATCH_PREFIX, Workspace

logger = logging.getLogger(__name__)

_KEY = "[0-9a-f]{24}"
_ANY_BUNDLE = object()


@dataclass(frozen=True)
class Garbage:
    kind: str
    name: str
    size: int


def collect(workspace: Workspace, states: bool, delete: bool) -> list[Garbage]:
    """With `states`, all hidden states count too. They are recomputed when a later step needs them."""
    if not delete:
        return _find(workspace, states)
    with lock(workspace, "start"):  # no run begins meanwhile
        _refuse_if_damaged(workspace)
        _refuse_if_running(workspace)
        found = _find(workspace, states)
        for garbage in found:
            workspace.fs.rm(workspace.path(garbage.name), recursive=True)
        publish(workspace)
    return found


def _refuse_if_damaged(workspace: Workspace) -> None:
    for run_id in run_ids(workspace):
        if not _is_whole(workspace, f"runs/{run_id}"):
            raise InputError(
                f"{workspace.path(f'runs/{run_id}')} is damaged, so what it needs is unknown. Run it again, "
                "and remove that folder."
            )


def _is_whole(workspace: Workspace, record: str) -> bool:
    """A record's files are numbered from 0."""
    count = sum(bool(re.fullmatch(r"\d+\.json", name)) for name in workspace.names_in(record))
    try:
        return all(workspace.read_json(f"{record}/{number:04}.json") for number in range(count))
    except (FileNotFoundError, ValueError):
        return False


def _refuse_if_running(workspace: Workspace) -> None:
    """The record of a killed run still says `running`, so the run's lock is what tells the two apart."""
    records = all_runs(workspace)
    latest = _latest(records)
    for found in records:
        if found.run["state"] == "running" or found in latest:  # one that has ended may still be publishing
            try:
                with lock(workspace, found.run["run_id"], wait=False):
                    pass
            except TimeoutError:
                raise InputError(f"{found.run['run']!r} is running. Try again when it has ended.") from None


def _current(records: Sequence[RecordedRun]) -> Iterator[RecordedRun]:
    """A run replaces only what it equals: a partial run no full one, and a stopped run no finished one."""
    full = [found for found in records if found.is_full]
    for kind in (records, full):
        yield from _latest(kind)
        yield from _latest([found for found in kind if _has_finished(found)])


def _has_finished(found: RecordedRun) -> bool:
    """A run whose bundle was refused has left the earlier run's in service."""
    return found.run["state"] == "completed" and all(note["kind"] != "refused" for note in found.notes)


def _latest(records: Sequence[RecordedRun]) -> list[RecordedRun]:
    """Of these runs, the last with each name, flow and bundle."""
    latest: dict[tuple[Any, ...], RecordedRun] = {}
    for found in records:
        name, bundle = (found.run["run"], found.run["flow"]), found.run.get("bundle")
        latest.pop((*name, _ANY_BUNDLE), None)
        latest.pop((*name, bundle), None)
        latest[*name, bundle if found.stands_apart else _ANY_BUNDLE] = found
    return list(latest.values())


def _needed(workspace: Workspace, states: bool) -> set[str]:
    """Artifacts, as `stage/key`."""
    needs: set[str] = set()
    for found in _current(all_runs(workspace)):
        needs.update(found.needs, (f"{entry['stage']}/{entry['key']}" for entry in found.artifacts))
    for stage, key in [name.split("/") for name in needs]:
        if stage == "states" and not states and (index := Artifact(workspace, stage, key)).is_intact():
            needs |= {f"{SHARDS}/{shard['key']}" for shard in Shards(index).listed}
    return needs


def _find(workspace: Workspace, states: bool) -> list[Garbage]:
    found, left = [], []
    for kind, name, ours in _unneeded(workspace, _needed(workspace, states)):
        if ours and not workspace.is_linked(name):
            found.append(Garbage(kind, name, workspace.fs.du(workspace.path(name))))
        else:
            left.append(workspace.location(name))
    if left:
        more = f" and {len(left) - 5:,} more" if len(left) > 5 else ""
        logger.info("Leaving alone what may not be funnel-router's: %s%s", ", ".join(left[:5]), more)
    return found


def _unneeded(workspace: Workspace, needs: set[str]) -> Iterator[tuple[str, str, bool]]:
    """The kind and the path of each, and whether it is ours."""
    for stage in workspace.names_in("artifacts"):
        for key in workspace.names_in(f"artifacts/{stage}"):
            if f"{stage}/{key}" not in needs:
                yield from ((stage, *part) for part in _parts(Artifact(workspace, stage, key)))
    keys = {name.split("/")[1] for name in needs}
    for name in workspace.names_in("checkpoints"):
        if name.partition("-")[0] not in keys:
            path = f"checkpoints/{name}"
            ours = bool(re.fullmatch(f"{_KEY}-{_KEY}", name)) and workspace.fs.isfile(workspace.path(path))
            yield "checkpoints", path, ours
    for name in workspace.names_in("scratch"):
        yield "scratch", f"scratch/{name}", name.startswith(SCRATCH_PREFIX)


def _parts(artifact: Artifact) -> list[tuple[str, bool]]:
    """The whole folder, and whether it is ours. Or each file, if the user has added some to ours."""
    if not _has_our_manifest(artifact):
        return [(artifact.name, False)]
    workspace, own = artifact.workspace, artifact.own_files()
    names = (path.rpartition("/")[2] for path in workspace.fs.ls(workspace.path(artifact.name), detail=False))
    parts = [(f"{artifact.name}/{name}", name in own) for name in sorted(filter(None, names))]
    whole = all(ours and not workspace.is_linked(path) for path, ours in parts)
    return [(artifact.name, True)] if whole else parts


def _has_our_manifest(artifact: Artifact) -> bool:
    try:
        return bool(re.fullmatch(_KEY, artifact.key)) and artifact.manifest()["stage"] == artifact.stage
    except (OSError, ValueError, KeyError, TypeError):
        return False
