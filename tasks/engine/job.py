"""A group of steps as one Prefect task, cached by the steps' keys. A worker on any machine can run it."""

import hashlib
import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import Task, task
from prefect.filesystems import RemoteFileSystem

from router_core.errors import InputError, Unavailable
from router_core.progress import progress
from router_core.team import TEAM
from storage.locks import lock
from storage.workspace import Workspace, explain_full_disk
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import use_own_device
from tasks.engine.event_files import recording_curves, recording_nothing, require_tensorboard
from tasks.engine.monitoring import in_background, measured, shown_in_ui
from tasks.engine.step import Step, Weight
from tasks.engine.teams import Member, joined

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

    @property
    def divisible(self) -> float:
        return 0.0 if self.reuse else self.steps[0].divisible

    def as_task(
        self, config: ComputeConfig, storage: Storage, member: Member | None = None
    ) -> Task[[], dict[str, Any]]:
        """A `member` of a team is not retried alone."""
        if config.tensorboard:
            require_tensorboard()
        keys, title = [step.key for step in self.steps], self.title
        key = keys[0] if len(keys) == 1 else hashlib.sha256(repr(keys).encode()).hexdigest()

        def make() -> dict[str, Any]:  # a closure, because Prefect inspects every field of a parameter
            return self._run(config.tensorboard, member)

        if member and not member.team.leads:
            title += f" (worker {member.team.rank + 1})"
            return task(name=self.steps[0].stage, task_run_name=lambda: title, persist_result=False)(make)
        retries = 0 if member else config.retries
        return task(
            name=self.steps[0].stage,
            task_run_name=lambda: title,  # a plain string would be read as a format template
            cache_key_fn=lambda context, parameters: key,
            refresh_cache=not (self.reuse and self._has_result(key)),
            persist_result=True,
            result_serializer="json",
            result_storage=storage,
            retries=retries,
            retry_delay_seconds=[config.retry_seconds * 2**attempt for attempt in range(retries)],
            retry_condition_fn=lambda task, run, state: worth_retrying(state.data),
        )(make)

    def _run(self, curves: bool, member: Member | None) -> dict[str, Any]:
        """Build the steps, and return the time and memory that this took."""
        if self.reuse:
            return {}
        use_own_device()
        with _freeing_tensors(), joined(member) if member else nullcontext():
            return self._lead(curves) if TEAM.get().leads else self._follow(curves)

    def _follow(self, curves: bool) -> dict[str, Any]:
        """Do what the leader does, once it has the lock, and keep none of the files."""
        if TEAM.get().agree(False):
            with self.workspace.scratch() as out, recording_nothing() if curves else nullcontext():
                self.steps[0].build(self.workspace, out)
            TEAM.get().gather(None)
        return {}

    def _lead(self, curves: bool) -> dict[str, Any]:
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
                started = time.perf_counter() - sum(step.earlier_seconds(workspace) for step in steps)
                if TEAM.get().agree(bool(steps)):
                    with recording_curves(workspace, steps[0]) if curves else nullcontext():
                        steps[0].build_together(workspace, outs)
                    TEAM.get().gather(None)  # so that nobody still needs the checkpoint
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


@contextmanager
def _freeing_tensors() -> Iterator[None]:
    """An error is kept until the run ends. Its frames would keep their tensors on the device."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def worth_retrying(error: object) -> bool:
    if isinstance(error, InputError) and not isinstance(error, Unavailable):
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
