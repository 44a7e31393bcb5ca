"""The routing head: a partition compiled into a few tensors.

UMAP cannot serve. It is a pickle, its first call compiles for a long time, and its answer depends on the
batch. What it preserves is each point's neighbours, so the head asks the neighbours directly.
"""

import math
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

_VOTERS = 15
_MAX_DIMENSIONS = 256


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
    votes: Tensor  # [n, K]: their clusters, one-hot
    general_centre: Tensor  # [g]
    whitening: Tensor  # [g, g]
    threshold: Tensor  # []

    def __call__(self, vectors: Tensor, general: Tensor) -> Choices:
        points = (F.normalize(vectors, dim=1) - self.centre) @ self.axes
        ranking = torch.addmm(self.squares, points, self.points.T, alpha=-2)
        voters = ranking.topk(min(_VOTERS, len(self.points)), largest=False, sorted=False).indices
        # The ranking's expanded form cancels badly near zero, where a training prompt must outvote the rest.
        weights = 1 / ((self.points[voters] - points[:, None]).square().sum(dim=2) + 1e-12)
        tally = (weights[:, None] @ self.votes[voters])[:, 0]
        most, cluster = tally.max(dim=1)
        distance = _distance(general, self.general_centre, self.whitening)
        return Choices(cluster, most / tally.sum(dim=1), distance, distance > self.threshold)

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name).contiguous() for field in fields(self)}

    @classmethod
    def fit(
        cls, vectors: Tensor, clusters: Tensor, general: Tensor, held_out: Tensor, false_alarms: float
    ) -> Self:
        """From the training prompts. `held_out` has the general vectors of the validation split."""
        centre, _, directions = _principal_axes(vectors)
        axes = directions[:, -_MAX_DIMENSIONS:]
        points = (F.normalize(vectors, dim=1) - centre) @ axes

        # Mahalanobis distance. The fewer rows a dimension, the less a small variance is believed.
        general_centre, variances, directions = _principal_axes(general)
        floor = 0.1 * general.shape[1] / len(general) * variances.mean() + 1e-12
        whitening = directions / (variances + floor).sqrt()

        # The conformal quantile: a new in-distribution prompt exceeds it with probability `false_alarms` or
        # less. Too few validation rows support no such claim, and then nothing counts as far.
        distances = _distance(held_out, general_centre, whitening).sort().values
        rank = math.ceil((len(distances) + 1) * (1 - false_alarms))
        threshold = distances[rank - 1] if rank <= len(distances) else torch.tensor(torch.inf)

        votes = F.one_hot(clusters).float()
        return cls(
            centre, axes, points, points.square().sum(dim=1), votes, general_centre, whitening, threshold
        )


def _principal_axes(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the normalised vectors: the mean, the variances in rising order, and their directions."""
    unit = F.normalize(vectors, dim=1).double()
    variances, directions = torch.linalg.eigh(torch.cov(unit.T))
    return unit.mean(dim=0).float(), variances.clamp(min=0).float(), directions.float()


def _distance(general: Tensor, centre: Tensor, whitening: Tensor) -> Tensor:
    return ((F.normalize(general, dim=1) - centre) @ whitening).norm(dim=1)
