"""One progress bar for a whole run. It corrects the run's estimate by the time that the work really takes."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from router_core.durations import duration_in_words
from router_core.progress import WHOLE_RUN, bar_options
from tasks.engine.step import Step

_TRUST_SECONDS = 60  # the estimate weighs as much as so many seconds of finished work
_STARTED: ContextVar[float] = ContextVar("started")


@contextmanager
def counting_from(started: float | None = None) -> Iterator[None]:
    """The runs inside this context count their time from then, or from now, unless an outer one says when."""
    token = _STARTED.set(_STARTED.get(started or time.time()))
    try:
        yield
    finally:
        _STARTED.reset(token)


class RunBar:
    """It shows nothing, and leaves each task its own bar, until it knows what to `expect`."""

    def __init__(self) -> None:
        self.started = _STARTED.get(time.time())
        self._bar: tqdm | None = None
        self._waiting: dict[str, float] = {}
        self._took = self._expected = float(_TRUST_SECONDS)
        self._per_step, self._limit = 0.0, math.inf

    def expect(self, seconds: Mapping[str, float], per_step: float = 0.0, limit: float | None = None) -> None:
        """`seconds` is the work that is left, by a step's key or by a stage.

        If a task takes more steps than it has announced, each adds `per_step` to the work after it.
        """
        self._waiting, self._per_step, self._limit = dict(seconds), per_step, limit or math.inf
        if self._bar is None:
            shape = "{percentage:3.0f}%|{bar:15}| {desc}"
            self._bar = tqdm(total=1, bar_format=shape, miniters=0, **bar_options("", ""))

    @property
    def spent(self) -> float:
        return time.time() - self.started

    @contextmanager
    def building(self, title: str, steps: Sequence[Step]) -> Iterator[None]:
        if self._bar is None:
            yield
            return
        own = sum(self._waiting.pop(name, 0.0) for step in steps for name in (step.key, step.stage))
        started, first, done = time.time(), dict[int, float](), 1.0

        def watch(inner: tqdm) -> None:
            """Only the task's first bar tells how far the task is."""
            nonlocal done
            total = inner.total or 0
            if not first:
                first[id(inner)] = total
            if (announced := first.get(id(inner), 0)) > inner.initial:
                done, whole = ((n - inner.initial) / (announced - inner.initial) for n in (inner.n, total))
                speed = (self._took + time.time() - started) / (self._expected + own * done)
                left = own * (whole - done) + self._per_step * (total - announced)
                self._show(speed, left, f"{title} {inner.n}/{total} {inner.postfix or ''}")

        self._show(self._took / self._expected, own, title)
        token = WHOLE_RUN.set(watch)
        try:
            yield
        finally:
            WHOLE_RUN.reset(token)
        self._took += time.time() - started
        self._expected += own * done

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, speed: float, left_in_task: float, task: str) -> None:
        """`speed` is in real seconds per estimated second."""
        assert self._bar is not None
        spent = self.spent
        left = min(speed * (left_in_task + sum(self._waiting.values())), max(self._limit - spent, 0))
        self._bar.total, self._bar.n = spent + left + 1, spent
        self._bar.set_description_str(f"about {duration_in_words(left)} left, {task.strip()}", refresh=False)
        self._bar.update(0)
