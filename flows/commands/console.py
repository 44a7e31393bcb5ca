"""What a command writes to stderr."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from router_core.loggers import PACKAGES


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
