"""The default recipe: the Funnel learns to predict a pair's target vector from the question alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.batching import in_batches
from router_core.backbone.tokens import SampleStates, TokenBatch
from router_core.pooling.funnel import Funnel

_SCALE_PAIRS = 2000  # pairs used to estimate each feature's scale
_MAX_MICRO_BATCH = 16  # questions of similar length that are padded together
_WARM_UP = 0.1


@dataclass(frozen=True)
class Scale:
    """Statistics to standardise the states: a few features are many times larger and would dominate."""

    mean: Tensor  # [d]
    deviation: Tensor  # [d]

    @classmethod
    def of(cls, pairs: Iterable[SampleStates]) -> Self:
        moments, tokens = torch.zeros((), dtype=torch.float64), 0
        for pair in islice(pairs, _SCALE_PAIRS):
            states = pair.question.states.double()
            moments = moments + torch.stack([states, states.square()]).sum(dim=1)
            tokens += len(states)
        mean, square = moments / tokens
        deviation = (square - mean.square()).clamp(min=0).sqrt()
        return cls(mean.float(), (deviation + 1e-3 * deviation.median() + 1e-8).float())


class Distillation:
    def __init__(
        self,
        student: Funnel,
        targets: Mapping[str, Tensor],
        scale: Scale,
        dropout: float,
        device: torch.device,
    ) -> None:
        self._student, self._targets, self._dropout, self._device = student, targets, dropout, device
        self._mean, self._deviation = scale.mean.to(device), scale.deviation.to(device)
        self.weights: list[Tensor] = []

    def measure(
        self, batch: list[SampleStates], training: bool, micro_batch_size: int
    ) -> tuple[float, float]:
        cosine = 0.0
        for part in in_batches(
            sorted(batch, key=lambda p: len(p.question.states)), min(micro_batch_size, _MAX_MICRO_BATCH)
        ):
            tokens = TokenBatch.of([pair.question for pair in part], self._device)
            states = (tokens.states - self._mean) / self._deviation
            if training and self._dropout:
                states = states * (torch.rand_like(states) >= self._dropout) / (1 - self._dropout)
            vectors = self._student(states, tokens.real)[-1][:, 0]
            targets = torch.stack([self._targets[pair.sample_id] for pair in part]).to(self._device)
            # Negative padding truncates, so a narrow Funnel gets the targets' leading components.
            targets = F.pad(targets, (0, vectors.shape[1] - targets.shape[1]))
            share = F.cosine_similarity(vectors, targets).sum() / len(batch)
            if training:
                (-share).backward()
            cosine += share.item()
        return 1 - cosine, cosine

    def lr_factor(self, done: float) -> float:
        return min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))

    def after_step(self) -> None:
        """The targets are fixed."""

    @torch.no_grad()
    def finish(self) -> None:
        """Fold the standardisation into the first projections, so that the saved Funnel takes raw states."""
        for name in ("blocks.0.key", "blocks.0.value"):
            weight, bias = (self._student.get_parameter(f"{name}.{part}") for part in ("weight", "bias"))
            weight.div_(self._deviation)
            bias.sub_(weight @ self._mean)
