"""Progress bars on stderr, and the callbacks through which a caller can watch long work."""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from router_core.team import TEAM

logger = logging.getLogger(__name__)

WATCHER: ContextVar[Callable[[tqdm], None]] = ContextVar("watcher")
"""A callback that is called on every update of a progress bar."""
RECORDER: ContextVar[Callable[[int, Mapping[str, float]], None]] = ContextVar("recorder")
"""A callback that takes the points of training curves: a step, and a value per curve."""
WHOLE_RUN: ContextVar[Callable[[tqdm], None]] = ContextVar("whole_run")
"""The same as `WATCHER`, for a run that shows one bar of its own in place of these."""


class _Bar(tqdm):
    def update(self, n: float | None = 1) -> None:
        super().update(n)
        for watcher in filter(None, [WATCHER.get(None), WHOLE_RUN.get(None)]):
            watcher(self)


class _Log:
    def write(self, text: str) -> None:
        if text.strip():
            logger.info("%s", text.strip())


def bar_options(description: str, unit: str) -> dict[str, Any]:
    """Options for tqdm. Without a terminal, a bar logs a line every 30 seconds, and short work is silent."""
    options = {"desc": description, "unit": unit, "leave": False, "disable": False}
    if sys.stderr.isatty():
        return options | {"delay": 0.2}
    return options | {"file": _Log(), "delay": 30, "mininterval": 30, "maxinterval": 60}


def progress(description: str, total: int, unit: str, done: int = 0) -> tqdm:
    hidden: dict[str, Any] = {"delay": math.inf} if WHOLE_RUN.get(None) or not TEAM.get().leads else {}
    return _Bar(total=total, initial=done, **bar_options(description, unit) | hidden)
