"""The routing head: a partition compiled into a few tensors.

UMAP cannot serve. It is a pickle, its first call compiles for a long time, and its answer depends on the
batch. What it preserves is each point's neighbours, so the head asks the neighbours directly.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_VOTERS = 15
MAX_DIMENSIONS = 256

# The few operations that torch and NumPy spell differently. `einsum` starts no threads to fight the model's.
_TORCH = SimpleNamespace(
    product=torch.matmul,
    amax=torch.amax,
    smallest=lambda x, k: x.topk(k, largest=False, sorted=False).indices,
)
_NUMPY = SimpleNamespace(
    product=partial(np.einsum, "ij,jk->ik"), amax=np.amax, smallest=lambda x, k: x.argpartition(k - 1)[:, :k]
)


@dataclass(frozen=True)
class Choices:
    """For each of B prompts."""

    cluster: Tensor
    confidence: Tensor
    """The cluster's share of the vote."""
    distance: Tensor
    """From the training prompts."""
    far: Tensor


@dataclass(frozen=True)
class RoutingHead:
    """Reads two vectors a prompt: the representation's, to choose, and a general one, to notice novelty.

    A Funnel learns to discard all but the training topics, so a foreign prompt lands inside some cluster
    like any other. The average state still shows that it is foreign.
    """

    centre: Tensor  # [d]
    axes: Tensor  # [d, p]
    points: Tensor  # [n, p]: the training prompts
    squares: Tensor  # [n]: their squared lengths
    votes: Tensor  # [n, K]: their clusters, one-hot; or how much each expert gains on them
    general_centre: Tensor  # [g]
    whitening: Tensor  # [g, g]
    threshold: Tensor  # []

    def __call__(self, vectors: Tensor, general: Tensor) -> Choices:
        if len(vectors) == 1 and vectors.is_cpu:  # most of the time would go into torch's cost of a call
            found = _choose(_NUMPY, self._arrays, vectors.numpy(force=True), general.numpy(force=True))
            return Choices(*map(torch.from_numpy, found))
        return Choices(*_choose(_TORCH, self, vectors, general))

    @cached_property
    def _arrays(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: tensor.numpy() for name, tensor in self.tensors().items()})

    def whiten(self, general: Tensor) -> Tensor:
        """The space in which a prompt's length is its distance from the training prompts."""
        return (_unit(general) - self.general_centre) @ self.whitening

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name).contiguous() for field in fields(self)}

    @classmethod
    def fit(
        cls, vectors: Tensor, votes: Tensor, general: Tensor, held_out: Tensor, false_alarms: float
    ) -> Self:
        """From the training prompts. `held_out` has the general vectors of the validation split."""
        centre, _, directions = _principal_axes(vectors)
        axes = directions[:, -MAX_DIMENSIONS:]
        points = (F.normalize(vectors, dim=1) - centre) @ axes

        # Mahalanobis distance. The fewer rows a dimension, the less a small variance is believed.
        general_centre, variances, directions = _principal_axes(general)
        floor = 0.1 * general.shape[1] / len(general) * variances.mean() + 1e-12
        whitening = directions / (variances + floor).sqrt()

        threshold = conformal_limit(_distance(_TORCH, held_out, general_centre, whitening), false_alarms)
        return cls(
            centre, axes, points, points.square().sum(dim=1), votes, general_centre, whitening, threshold
        )


def conformal_limit(held_out: Tensor, share: float) -> Tensor:
    """What a new value exceeds with probability `share` or less; infinite if too few support such a claim."""
    rank = math.ceil((len(held_out) + 1) * (1 - share))
    limit = held_out.sort().values[rank - 1] if rank <= len(held_out) else torch.tensor(torch.inf)
    return limit * 1.001  # or rounding would decide for the very prompt that set it


def _principal_axes(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the normalised vectors: the mean, the variances in rising order, and their directions."""
    unit = F.normalize(vectors, dim=1).double()
    variances, directions = torch.linalg.eigh(torch.cov(unit.T))
    return unit.mean(dim=0).float(), variances.clamp(min=0).float(), directions.float()


def _choose(ops: SimpleNamespace, head: Any, vectors: Any, general: Any) -> tuple[Any, ...]:
    points = ops.product(_unit(vectors) - head.centre, head.axes)
    ranking = head.squares - 2 * ops.product(points, head.points.T)
    voters = ops.smallest(ranking, min(_VOTERS, len(head.points)))
    # The ranking's expanded form cancels badly near zero, where a training prompt must outvote the rest.
    weights = 1 / (((head.points[voters] - points[:, None]) ** 2).sum(2) + 1e-12)
    tally = (weights[:, :, None] * head.votes[voters]).sum(1)
    distance = _distance(ops, general, head.general_centre, head.whitening)
    return tally.argmax(1), ops.amax(tally, 1) / tally.sum(1), distance, distance > head.threshold


def _unit(vectors: Any) -> Any:
    return vectors / ((vectors * vectors).sum(1)[:, None] + 1e-24) ** 0.5


def _distance(ops: SimpleNamespace, general: Any, centre: Any, whitening: Any) -> Any:
    return (ops.product(_unit(general) - centre, whitening) ** 2).sum(1) ** 0.5
