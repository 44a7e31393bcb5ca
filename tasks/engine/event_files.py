"""Write a step's training curves into the workspace, as a TensorBoard event file."""

import io
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from router_core.errors import require
from router_core.progress import RECORDER
from storage.workspace import Workspace
from tasks.engine.step import Step

_FOLDER = "tensorboard"
_UPLOAD_SECONDS = 10


def require_tensorboard() -> None:
    require("tensorboard", "compute.tensorboard", "tensorboard")


@contextmanager
def recording_curves(workspace: Workspace, step: Step) -> Iterator[None]:
    """A step that reports no curves gets no file."""
    require_tensorboard()  # a Ray node has its own packages
    run = re.sub(r"[^\w.=-]+", "-", step.label).strip("-")
    events = _EventFile(workspace, f"{_FOLDER}/{run}-{step.key[:8]}")
    token = RECORDER.set(events.add)
    try:
        yield
    finally:
        RECORDER.reset(token)
        events.flush()


@contextmanager
def recording_nothing() -> Iterator[None]:
    """For the other members of a team, which must take part in the leader's validation."""
    token = RECORDER.set(lambda step, values: None)
    try:
        yield
    finally:
        RECORDER.reset(token)


class _EventFile:
    """torch's `SummaryWriter` would not go through the workspace's file system."""

    def __init__(self, workspace: Workspace, folder: str) -> None:
        # TensorBoard reads a run's files in the order of their names.
        self._workspace, self._name = workspace, f"{folder}/events.out.tfevents.{time.time():.6f}"
        self._content, self._written, self._flushed_at = io.BytesIO(), 0, -math.inf

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if not self._content.tell():
            self._append(file_version="brain.Event:2")
            self._append(step=0, session_log={"status": "START"})  # drops the points of an earlier attempt
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._append(step=step, summary={"value": scalars})
        if self._workspace.is_local or time.monotonic() - self._flushed_at >= _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        content = self._content.getvalue()
        if len(content) == self._written:
            return
        if self._workspace.is_local:  # TensorBoard keeps the file open, and would not see it being replaced
            path = Path(self._workspace.path(self._name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(content[self._written :])
        else:  # object stores cannot append
            self._workspace.write_bytes(self._name, content)
        self._written, self._flushed_at = len(content), time.monotonic()

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._content).write(Event(wall_time=time.time(), **fields).SerializeToString())
