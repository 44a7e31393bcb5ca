"""A worker process that has one of this machine's devices to itself."""

import multiprocessing
import os
import threading
from multiprocessing.queues import SimpleQueue

import torch

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_own: list[str] = []


def share_out(workers: int) -> "SimpleQueue[str]":
    """For each worker, a device as the environment names it; empty without CUDA."""
    count, named = torch.cuda.device_count(), os.environ.get(_VISIBLE)
    devices = (named.split(",") if named else list(map(str, range(count))))[:count] or [""]
    queue: SimpleQueue[str] = multiprocessing.get_context("spawn").SimpleQueue()
    for worker in range(workers):
        queue.put(devices[worker % len(devices)])
    return queue


def start_worker(devices: "SimpleQueue[str]", threads: int) -> None:
    _own.append(devices.get())
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def use_own_device() -> None:
    """Before each task, since Prefect gives each the parent's environment."""
    if _own:
        os.environ[_VISIBLE] = _own[0]


def _end_with_parent() -> None:
    """A killed run must not leave a worker that holds a device and a lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
