"""Keep the weights that did best on validation rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from router_core.experts.loss import Fit

MAX_VALIDATION_ROWS = 256
MIN_ROWS_TO_REJECT = 20  # most branches help, so a check on fewer rows would mostly discard good ones
_MAX_CHECKS = 8


def steps_to_check(steps: int, steps_per_epoch: int) -> set[int]:
    """An adapter overfits only on rows that it has seen before, so one check per epoch is enough."""
    interval = max(steps_per_epoch, math.ceil(steps / _MAX_CHECKS), 1)
    return {*range(interval, steps, interval), steps}


class BestCheckpoint:
    def __init__(self, parameters: Sequence[Tensor], measure: Callable[[], Fit]) -> None:
        self._parameters, self._measure = parameters, measure
        self.weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
        self.position: dict[str, Any] = {"wrong_tokens": math.inf, "loss": None, "step": None}

    @torch.no_grad()
    def check(self, step: int) -> None:
        fit = self._measure()
        if fit < (self.position["wrong_tokens"], self.position["loss"]):
            self.position = {**fit._asdict(), "step": step}
            for kept, parameter in zip(self.weights, self._parameters, strict=True):
                kept.copy_(parameter)

    @torch.no_grad()
    def restore(self) -> None:
        for kept, parameter in zip(self.weights, self._parameters, strict=True):
            parameter.copy_(kept)
