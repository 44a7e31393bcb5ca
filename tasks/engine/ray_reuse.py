"""Let a Ray worker keep its model from one GPU task to the next.

By default Ray ends a worker after each such task, because an idle worker would keep its GPU memory, and
because a process cannot move to another GPU. These hooks end the worker in just those two cases.
"""

import os
import threading
from typing import Any

from prefect import Task

_IDLE_SECONDS = 3  # Ray sends a waiting task at once, and a new process takes longer to load a model
_own_devices: list[str | None] = []
_timers: list[threading.Timer] = []


def keep_worker(task: Task[[], Any], has_gpu: bool) -> None:
    def on_start(*_: Any, **__: Any) -> None:
        _begin(has_gpu)

    task.on_running(on_start)
    task.on_completion(_end_when_idle)
    task.on_failure(_end_when_idle)


def _begin(has_gpu: bool) -> None:
    while _timers:
        _timers.pop().cancel()
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _own_devices and not (has_gpu and devices == _own_devices[0]):
        os._exit(1)  # Ray then runs the task in another process
    if has_gpu:
        _own_devices[:] = [devices]


def _end_when_idle(*_: Any, **__: Any) -> None:
    if _own_devices:
        _timers.append(timer := threading.Timer(_IDLE_SECONDS, os._exit, [0]))
        timer.daemon = True
        timer.start()
