"""Validation while an adapter trains: keep its best weights, and report its curves if someone watches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.model import Backbone
from router_core.experts.examples import Example
from router_core.experts.loss import Fit, measure_fit
from router_core.memory import AdaptiveBatchSize
from router_core.progress import RECORDER

MAX_VALIDATION_ROWS = 256
MIN_ROWS_TO_REJECT = 20  # a decay mostly helps, so a check on fewer rows would mostly discard good ones
_MAX_CHECKS = 8
_EXAMPLES = 64  # per point of a curve, which then takes as long as three or four steps
_MIN_INTERVAL = 20
_MAX_INTERVALS = 20


def steps_to_check(steps: int, steps_per_epoch: int) -> set[int]:
    """An adapter overfits only on rows that it has seen before, so one check per epoch is enough."""
    interval = max(steps_per_epoch, math.ceil(steps / _MAX_CHECKS), 1)
    return {*range(interval, steps, interval), steps}


class BestCheckpoint:
    def __init__(self, parameters: Sequence[Tensor], measure: Callable[[], Fit]) -> None:
        self._parameters, self._measure = parameters, measure
        self.weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
        self.position: dict[str, Any] = {"wrong_tokens": math.inf, "loss": None, "step": None}
        self.checked: list[tuple[int, float]] = []
        """The step and the loss of every check."""

    @torch.no_grad()
    def check(self, step: int) -> None:
        fit = self._measure()
        self.checked.append((step, fit.loss))
        if fit < (self.position["wrong_tokens"], self.position["loss"]):
            self.position = {**fit._asdict(), "step": step}
            for kept, parameter in zip(self.weights, self._parameters, strict=True):
                kept.copy_(parameter)

    @torch.no_grad()
    def restore(self) -> None:
        for kept, parameter in zip(self.weights, self._parameters, strict=True):
            parameter.copy_(kept)


class Curves:
    """Watching must not change the adapter, so this shares no cache or batch size with the training loop."""

    def __init__(self, backbone: Backbone, held_out: Sequence[Example], steps: int, batch_size: int) -> None:
        self._record = RECORDER.get(None)
        self._backbone, self._batch_size = backbone, AdaptiveBatchSize(batch_size, "examples")
        self._examples = held_out[:: math.ceil(len(held_out) / _EXAMPLES) or 1]
        self._steps, self._interval = steps, max(_MIN_INTERVAL, math.ceil(steps / _MAX_INTERVALS))
        self.validated: list[tuple[int, float, float]] = []
        """The step, the loss and the share of right tokens. A checkpoint holds them."""

    def start(self, losses: Sequence[float], validated: Sequence[tuple[int, float, float]]) -> None:
        """A resumed run reports its checkpoint's history again, so its curves are whole."""
        if self._record is None:
            return
        self.validated = list(validated)
        points = [(step, {"loss/train": loss}) for step, loss in enumerate(losses, 1)]
        points += [(step, _validation(loss, accuracy)) for step, loss, accuracy in validated]
        for step, values in sorted(points, key=lambda point: point[0]):
            self._record(step, values)
        if not losses:
            self._validate(0)

    def add(self, step: int, loss: float) -> None:
        if self._record:
            self._record(step, {"loss/train": loss})
            self._validate(step)

    def _validate(self, step: int) -> None:
        if self._record and self._examples and (step == self._steps or not step % self._interval):
            fit = self._batch_size.run(partial(measure_fit, self._backbone, self._examples))
            accuracy = 1 - fit.wrong_tokens / sum(len(example.learned) for example in self._examples)
            self.validated.append((step, fit.loss, accuracy))
            self._record(step, _validation(fit.loss, accuracy))


def _validation(loss: float, accuracy: float) -> dict[str, float]:
    return {"loss/validation": loss, "token_accuracy/validation": accuracy}
