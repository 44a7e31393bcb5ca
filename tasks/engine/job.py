"""A group of steps as one Prefect task, cached by the steps' keys. A worker on any machine can run it."""

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import Task, task
from prefect.client.schemas.objects import State
from prefect.filesystems import RemoteFileSystem

from router_core.errors import InputError, Unavailable
from router_core.progress import progress
from storage.locks import lock
from storage.workspace import Workspace, explain_full_disk
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import use_own_device
from tasks.engine.event_files import recording_curves, require_tensorboard
from tasks.engine.monitoring import in_background, measured, shown_in_ui
from tasks.engine.step import Step, Weight

logger = logging.getLogger(__name__)

_RESULTS = "prefect"
_SAVE_SECONDS = 20
Storage = Path | RemoteFileSystem | None


@dataclass(frozen=True)
class Job:
    workspace: Workspace
    batches: Sequence[Sequence[Step]]
    reuse: bool = False
    """The artifact is up to date, so the task only appears as Cached in the Prefect UI."""

    @property
    def steps(self) -> list[Step]:
        return [step for batch in self.batches for step in batch]

    @property
    def title(self) -> str:
        return self.steps[0].title(self.steps)

    @property
    def needs(self) -> Weight:
        return "light" if self.reuse else self.steps[0].needs

    def as_task(self, config: ComputeConfig, storage: Storage) -> Task[[], dict[str, Any]]:
        if config.tensorboard:
            require_tensorboard()
        keys, title = [step.key for step in self.steps], self.title
        key = keys[0] if len(keys) == 1 else hashlib.sha256(repr(keys).encode()).hexdigest()

        def make() -> dict[str, Any]:  # a closure, because Prefect inspects every field of a parameter
            return self._run(config.tensorboard)

        return task(
            name=self.steps[0].stage,
            task_run_name=lambda: title,  # a plain string would be read as a format template
            cache_key_fn=lambda context, parameters: key,
            refresh_cache=not (self.reuse and self._has_result(key)),
            persist_result=True,
            result_serializer="json",
            result_storage=storage,
            retries=config.retries,
            retry_delay_seconds=[config.retry_seconds * 2**attempt for attempt in range(config.retries)],
            retry_condition_fn=_worth_retrying,
        )(make)

    def _run(self, curves: bool) -> dict[str, Any]:
        """Build the steps, and return the time and memory that this took."""
        if self.reuse:
            return {}
        use_own_device()
        with shown_in_ui(self.title), measured() as cost, explain_full_disk(self.workspace):
            logger.info("%s ...", self.title)
            if len(self.batches) == 1:
                self._make(self.batches[0], curves)
                return cost
            with progress(self.title, len(self.batches), "part") as bar:
                bar.update(0)
                for batch in self.batches:
                    self._make(batch, curves)
                    bar.update()
        return cost

    def _make(self, batch: Sequence[Step], curves: bool) -> None:
        workspace = self.workspace
        with ExitStack() as locks:
            # Always lock in the same order, so that two runs cannot deadlock.
            for key in sorted(
                {locked.key for step in batch for locked in (step, step.shares_checkpoint_with)}
            ):
                locks.enter_context(lock(workspace, key))
            # Another run, or an earlier attempt, may have built it by now.
            steps = [step for step in batch if not step.is_current(workspace)]
            with ExitStack() as drafts:
                abouts = [{**step.identity, "inputs": step.input_digests(workspace)} for step in steps]
                outs = [
                    (step, drafts.enter_context(step.artifact(workspace).draft(about)))
                    for step, about in zip(steps, abouts, strict=True)
                ]
                started = time.perf_counter()
                if steps:
                    with recording_curves(workspace, steps[0]) if curves else nullcontext():
                        steps[0].build_together(workspace, outs)
                for about in abouts:  # the manifests are written when the drafts close
                    about["seconds"] = (time.perf_counter() - started) / len(steps)
            for step in steps:
                if step.resumable:
                    step.checkpoint(workspace).remove()

    def _has_result(self, key: str) -> bool:
        """Prefect writes a result in place, so a crash can leave a half-written file."""
        try:
            return bool(self.workspace.read_json(f"{_RESULTS}/{key}"))
        except (FileNotFoundError, ValueError):
            return False


def _worth_retrying(task: object, run: object, state: State[Any]) -> bool:
    if isinstance(error := state.data, InputError) and not isinstance(error, Unavailable):
        return False
    logger.warning("%s: %s. Trying again.", type(error).__name__, error)
    return True


def result_storage(workspace: Workspace) -> Storage:
    """Where Prefect keeps task results. They only serve to show a task as Cached in the UI."""
    if workspace.is_local:
        return Path(workspace.path(_RESULTS))
    url = workspace.fs.unstrip_protocol(workspace.path(_RESULTS).lstrip("/"))
    block = RemoteFileSystem(basepath=url)
    # Prefect accepts remote storage only as a block that is saved on its server.
    name = f"funnel-router-{hashlib.sha256(url.encode()).hexdigest()[:16]}"
    try:
        in_background(lambda: block.save(name, overwrite=True)).result(_SAVE_SECONDS)
    except Exception:  # the server is down: use Prefect's default folder for this run
        return None
    return block
