"""What a command writes to stderr."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler

from tqdm import tqdm

from router_core.loggers import PACKAGES


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a server outlives its terminal, and its log's disk may be full
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def set_up_logging() -> None:
    """Print our messages as plain lines, and silence the libraries. Call this before importing them."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)  # about a kernel that we never use
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_AboveBars()], False
        logger.setLevel(logging.INFO)


@contextmanager
def hiding_logs(up_to: int) -> Iterator[None]:
    logging.disable(up_to)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def holding_logs() -> Iterator[list[logging.LogRecord]]:
    """Collect our messages instead of printing them."""
    held = BufferingHandler(sys.maxsize)
    before = [(logger, logger.handlers, logger.propagate) for logger in map(logging.getLogger, PACKAGES)]
    for logger, _, _ in before:
        logger.handlers, logger.propagate = [held], False
    try:
        yield held.buffer
    finally:
        for logger, handlers, propagate in before:
            logger.handlers, logger.propagate = handlers, propagate


@contextmanager
def loading_libraries() -> Iterator[None]:
    """For imports that take seconds. They create millions of objects, which the collector need not scan."""
    logging.getLogger(__name__).info("Loading the libraries ...")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def quiet_prefect() -> None:
    """Send Prefect's run logs to its server only. On the terminal they would repeat our own."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).propagate = False
