"""funnel-router's loggers, and how a command and its workers print them."""

import logging
import os
import sys
from contextlib import suppress

from tqdm import tqdm

PACKAGES = ("flows", "tasks", "storage", "router_core")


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


def is_set_up() -> bool:
    """Not in a user's own program, whose logging stays as it is."""
    return any(isinstance(handler, _AboveBars) for handler in logging.getLogger(PACKAGES[0]).handlers)


def quiet_prefect() -> None:
    """Send Prefect's run logs to its server only. On the terminal they would repeat our own."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).propagate = False
