"""Run steps as Prefect tasks, with the artifact's key as the cache key."""

import hashlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from prefect import task
from prefect.filesystems import RemoteFileSystem

from storage.workspace import Workspace
from tasks.step import Step

logger = logging.getLogger(__name__)

_RESULTS = "prefect"
S = TypeVar("S", bound=Step)


class Builder:
    """Brings artifacts up to date for one execution, inputs first, each at most once."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.outcomes: Counter[str] = Counter()
        self._done: set[str] = set()
        self._results = _result_storage(workspace)

    def build(self, steps: Iterable[Step]) -> None:
        waiting = list({step.key: step for step in steps if step.key not in self._done}.values())
        if not waiting:
            return
        self.build(needed for step in waiting for needed in step.inputs if not needed.evictable)
        outdated = self.outdated(waiting)
        self.build(needed for step in outdated for needed in step.inputs)

        batches = defaultdict(list)
        for step in outdated:
            batches[step.batch].append(step)
        rebuilt = {step.key for step in outdated}
        for step in waiting:
            if step.key not in rebuilt:
                self._run([step], reuse=True)
        for batch in batches.values():
            self._run(batch, reuse=False)

    def outdated(self, steps: Iterable[S]) -> list[S]:
        """The steps that need building, given that their inputs are built."""
        return [step for step in {step.key: step for step in steps}.values() if not self._is_current(step)]

    def _is_current(self, step: Step) -> bool:
        # A rebuilt input need not come out the same on a GPU. An adapter must not outlive its cluster.
        artifact = step.artifact(self.workspace)
        return (
            artifact.is_intact()
            and artifact.manifest().get("inputs") == _input_digests(step, self.workspace)
            and step.is_final(self.workspace)
        )

    def _run(self, steps: Sequence[Step], reuse: bool) -> None:
        if steps[0].key in self._done:
            return
        workspace, label = self.workspace, ", ".join(step.label for step in steps[:3])
        label += f" and {len(steps) - 3} more" if len(steps) > 3 else ""

        def make() -> list[str]:
            if not reuse:
                _make(steps, workspace)
            return [step.artifact(workspace).name for step in steps]

        key = (
            steps[0].key
            if len(steps) == 1
            else hashlib.sha256(repr([s.key for s in steps]).encode()).hexdigest()
        )
        if not reuse:
            logger.info("%s ...", label)
        started = time.perf_counter()
        as_task = task(
            name=steps[0].stage,
            task_run_name=lambda: label,  # a plain string would be read as a format template
            cache_key_fn=lambda context, parameters: key,
            refresh_cache=not (reuse and self._has_result(key)),
            persist_result=True,
            result_serializer="json",
            result_storage=self._results,
        )
        as_task(make)()
        logger.info("%s: %s", label, "cached" if reuse else f"built in {time.perf_counter() - started:.1f} s")
        self.outcomes["cached" if reuse else "built"] += len(steps)
        self._done.update(step.key for step in steps)

    def _has_result(self, key: str) -> bool:
        """Prefect writes a result in place, so a crash can leave half of one."""
        try:
            return bool(self.workspace.read_json(f"{_RESULTS}/{key}"))
        except (FileNotFoundError, ValueError):
            return False


def _make(steps: Sequence[Step], workspace: Workspace) -> None:
    with ExitStack() as drafts:
        outs = []
        for step in steps:
            about = {**step.recipe, "inputs": _input_digests(step, workspace)}
            outs.append((step, drafts.enter_context(step.artifact(workspace).draft(about))))
        steps[0].build_together(workspace, outs)


def _input_digests(step: Step, workspace: Workspace) -> dict[str, str]:
    return {needed.key: needed.artifact(workspace).digest() for needed in step.inputs if not needed.evictable}


def _result_storage(workspace: Workspace) -> Path | RemoteFileSystem:
    if workspace.is_local:
        return Path(workspace.path(_RESULTS))
    url = workspace.fs.unstrip_protocol(workspace.path(_RESULTS).lstrip("/"))
    block = RemoteFileSystem(basepath=url)
    # Prefect takes remote storage only as a block that its server knows.
    block.save(f"funnel-router-{hashlib.sha256(url.encode()).hexdigest()[:16]}", overwrite=True)
    return block
