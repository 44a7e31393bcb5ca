"""Set up a worker process, and give it its own part of this machine's CUDA devices."""

import logging
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.queues import SimpleQueue

import torch

from router_core.errors import InputError
from router_core.loggers import quiet_prefect, set_up_logging
from tasks.engine.monitoring import SENDER_LOGGERS

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_own: list[str] = []


def share_out(workers: int) -> "SimpleQueue[str]":
    """A queue with one CUDA_VISIBLE_DEVICES value per worker. Without CUDA the values are empty."""
    count, named = torch.cuda.device_count(), os.environ.get(_VISIBLE)
    devices = (named.split(",") if named else list(map(str, range(count))))[:count] or [""]
    queue: SimpleQueue[str] = multiprocessing.get_context("spawn").SimpleQueue()
    each = max(1, len(devices) // workers)
    for worker in range(workers):
        queue.put(",".join(devices[worker * each % len(devices) :][:each]))
    return queue


def start_worker(devices: "SimpleQueue[str]", threads: int, parent: Connection, plain_logs: bool) -> None:
    """The worker exits as soon as the other end of the pipe `parent` is closed."""
    _own.append(devices.get())
    os.environ[_VISIBLE] = _own[0]
    if _own[0]:  # CUDA reads the variable once, and a task's imports run with the parent's value
        torch.cuda.init()
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # on Ctrl-C the parent ends its workers
    if plain_logs:
        set_up_logging()
        quiet_prefect()
    for name in SENDER_LOGGERS:  # the parent warns if the Prefect server is gone
        logging.getLogger(name).addFilter(lambda record: record.levelno < logging.WARNING)


def use_own_device() -> None:
    """Call this at the start of each task, because Prefect gives each task the parent's environment."""
    if _own:
        os.environ[_VISIBLE] = _own[0]
        if torch.cuda.device_count() > len(_own[0].split(",")):
            raise InputError(
                "A worker used CUDA before it was given its own GPU, so all workers would share one. "
                "Move CUDA calls in your script under `if __name__ == '__main__':`."
            )


def _end_with_parent(parent: Connection) -> None:
    """A stopped or killed run must not leave a worker that holds a device and a lock."""
    wait([parent])
    os._exit(1)
