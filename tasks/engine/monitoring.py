"""What a running task reports: logs and progress to the Prefect UI, time and memory to the run's record."""

import logging
import platform
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar, cast
from uuid import UUID

import psutil
import torch
from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler
from tqdm import tqdm

from router_core.errors import EngineError, InputError, TasksFailed
from router_core.loggers import PACKAGES
from router_core.progress import WATCHER

T = TypeVar("T")

REPORT_SECONDS = 10.0
_LAST_REPORT_SECONDS = 3
# Where Prefect logs each event that it could not send to its server.
SENDER_LOGGERS = ("prefect.events.clients", "prefect._internal.concurrency")


def in_background(call: Callable[[], T]) -> Future[T]:
    """Call the Prefect server from another thread, so that the caller decides how long to wait.

    Unlike a thread pool's threads, this one does not keep the process from exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


@cache
def _log_sender() -> APILogHandler:
    handler = APILogHandler()
    handler.addFilter(lambda _: bool(TaskRunContext.get() or FlowRunContext.get()))
    handler.addFilter(lambda record: record.name != "router_core.progress")  # `shown_in_ui` sends the bars
    return handler


def is_explained(error: BaseException | None) -> bool:
    """Whether the error's message says it all. Any other error may be a bug, and keeps its traceback."""
    cause = error.__cause__ if isinstance(error, TasksFailed) else error
    return isinstance(cause, InputError | EngineError)


def _drop_needless_traceback(record: logging.LogRecord) -> bool:
    if not (record.exc_info and is_explained(record.exc_info[1])):
        return True
    record.exc_info = None
    return record.name == "prefect.task_runs"  # the flow has logged the error itself


def forward_logs() -> None:
    """From now on, also send this process's log messages to the Prefect flow or task that wrote them."""
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.addHandler(_log_sender())
        logger.setLevel(logger.level or logging.INFO)
    for name in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(_drop_needless_traceback)


@contextmanager
def shown_in_ui(title: str) -> Iterator[None]:
    """Show a long task's outermost progress bar as a Prefect artifact, and log its loss and speed.

    Training never waits for an update of the artifact, and a failed update is ignored.
    """
    forward_logs()
    outermost: list[tqdm] = []
    artifact: UUID | None = None
    sending: Future[None] | None = None
    last = time.monotonic()

    def show(percent: float) -> None:
        nonlocal artifact
        if artifact:
            update_progress_artifact(artifact, percent)
        else:
            artifact = cast(UUID, create_progress_artifact(percent, description=title))

    def show_finished(previous: Future[None]) -> None:
        wait([previous])
        show(100.0)

    def watch(bar: tqdm) -> None:
        nonlocal last, sending
        if not outermost or outermost[0].disable:  # tqdm disables a bar when it closes
            outermost[:] = [bar]
        if time.monotonic() - last >= REPORT_SECONDS:
            last = time.monotonic()
            figures: dict[str, Any] = {**bar.format_dict, "ncols": 0}
            get_run_logger().info("%s", bar.format_meter(**figures))
            if sending is None or sending.done():
                percent = min(100.0, 100 * outermost[0].n / (outermost[0].total or 1))
                sending = in_background(partial(show, percent))

    token = WATCHER.set(watch)
    try:
        yield
    finally:
        WATCHER.reset(token)
    if sending:
        wait([in_background(partial(show_finished, sending))], _LAST_REPORT_SECONDS)


@contextmanager
def measured() -> Iterator[dict[str, Any]]:
    """Yield a dict that holds the block's time and peak memory once the block has ended.

    Memory is that of the whole process, sampled 20 times per second. For GPUs, it is that of the fullest.
    """
    process, ended, started = psutil.Process(), threading.Event(), time.perf_counter()
    peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not ended.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    for gpu in _gpus_in_use():
        torch.cuda.reset_peak_memory_stats(gpu)
    cost: dict[str, Any] = {"host": platform.node()}
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield cost
    finally:
        ended.set()
        cost["seconds"], cost["peak_memory_mb"] = time.perf_counter() - started, peak / 1e6
        if gpus := _gpus_in_use():
            cost["peak_gpu_mb"] = max(map(torch.cuda.max_memory_allocated, gpus)) / 1e6


def _gpus_in_use() -> list[int]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [gpu for gpu in gpus if torch.cuda.max_memory_reserved(gpu)]
