"""What a running task tells: its log and progress to the Prefect UI, and its cost to the run's record."""

import logging
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import httpx
import psutil
import torch
from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler
from tqdm import tqdm

from router_core.loggers import PACKAGES
from router_core.progress import WATCHER

REPORT_SECONDS = 10.0


@cache
def forward_logs() -> None:
    """From now on, this process's messages also go to the flow or task run that they come from."""
    handler = APILogHandler()
    handler.addFilter(lambda _: bool(TaskRunContext.get() or FlowRunContext.get()))
    handler.addFilter(lambda record: record.name != "router_core.progress")  # `shown_in_ui` sends the bars
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


@contextmanager
def shown_in_ui(title: str) -> Iterator[None]:
    """A long task's outermost bar becomes a progress artifact, and its loss and pace a log line."""
    forward_logs()
    outermost: list[tqdm] = []
    shown: list[Any] = []
    last = time.monotonic()

    def show(percent: float) -> None:
        with suppress(httpx.HTTPError):  # a restarting server must not cost hours of training
            if shown:
                update_progress_artifact(shown[0], percent)
            else:
                shown.append(create_progress_artifact(percent, description=title))

    def watch(bar: tqdm) -> None:
        nonlocal last
        if not outermost or outermost[0].disable:  # as a closed bar is
            outermost[:] = [bar]
        if time.monotonic() - last >= REPORT_SECONDS:
            last = time.monotonic()
            figures: dict[str, Any] = {**bar.format_dict, "ncols": 0}
            get_run_logger().info("%s", bar.format_meter(**figures))
            show(min(100.0, 100 * outermost[0].n / (outermost[0].total or 1)))

    token = WATCHER.set(watch)
    try:
        yield
    finally:
        WATCHER.reset(token)
    if shown:
        show(100.0)


@contextmanager
def measured() -> Iterator[dict[str, Any]]:
    """Filled in when the block ends. Memory is the whole process's, sampled 20 times a second."""
    process, ended, started = psutil.Process(), threading.Event(), time.perf_counter()
    peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not ended.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    cost: dict[str, Any] = {"host": platform.node()}
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield cost
    finally:
        ended.set()
        cost["seconds"], cost["peak_memory_mb"] = time.perf_counter() - started, peak / 1e6
        if torch.cuda.is_initialized():
            cost["peak_gpu_mb"] = torch.cuda.max_memory_allocated() / 1e6
