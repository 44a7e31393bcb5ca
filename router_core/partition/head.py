"""The routing head: a partition compiled into a few tensors.

UMAP is not suitable for serving: it is saved as a pickle, its first call compiles for a long time, and its
output depends on the batch. UMAP preserves each point's neighbours, so the head uses a nearest-neighbour vote
instead.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.tokens import TokenBatch
from router_core.data.units import MIN_UNITS
from router_core.pooling.poolers.average import average_pool

_VOTERS = 15
# The lower bound of `a` in `_spread`: the part that does not shrink with prompt length.
_MIN_CONSTANT_SHARE = 0.1
_ROUNDING = 1e-4  # of a distance between unit vectors
MAX_DIMENSIONS = 256
_LEEWAY = 1.1  # how much further away a prompt may be if it is `shifted`

# The few operations whose names differ between torch and NumPy. `einsum` is used because it starts no threads
# that would compete with the model's.
_TORCH = SimpleNamespace(
    product=torch.matmul,
    amax=torch.amax,
    smallest=lambda x, k: x.topk(k, largest=False, sorted=False).indices,
)
_NUMPY = SimpleNamespace(
    product=partial(np.einsum, "ij,jk->ik"), amax=np.amax, smallest=lambda x, k: x.argpartition(k - 1)[:, :k]
)


@dataclass(frozen=True)
class NoveltyVectors:
    """One vector per prompt, used to detect prompts that are unlike the training data.

    Unlike a Funnel's vector, it has not been trained to keep only certain topics.
    """

    vectors: Tensor  # [B, g]
    tokens: Tensor  # [B]: the number of token states that each vector averages
    shifted: Tensor | None = None  # [B]: whether other text came before them, which makes them look novel

    @classmethod
    def whole(cls, vectors: Tensor) -> Self:
        """Wrap vectors that we did not average over tokens, such as a sentence encoder's."""
        return cls(vectors, vectors.new_ones(len(vectors)))

    @classmethod
    def average(cls, batch: TokenBatch) -> Self:
        return cls(average_pool(batch.states, batch.real), batch.real.sum(dim=1).float())

    def __getitem__(self, rows: slice | list[bool]) -> Self:
        shifted = None if self.shifted is None else self.shifted[rows]
        return type(self)(self.vectors[rows], self.tokens[rows], shifted)

    @property
    def leeway(self) -> Tensor:
        return torch.ones_like(self.tokens) if self.shifted is None else 1 + (_LEEWAY - 1) * self.shifted


@dataclass(frozen=True)
class Decisions:
    """The head's output. Each tensor has one entry per prompt."""

    cluster: Tensor
    confidence: Tensor
    """The chosen cluster's share of the vote."""
    distance: Tensor
    """The prompt's distance from the training prompts."""
    far: Tensor


@dataclass(frozen=True)
class RoutingHead:
    """Takes two vectors per prompt: the pooled one chooses a cluster, and the other detects novelty.

    A Funnel learns to discard everything except the training topics, so an out-of-distribution prompt lands
    inside some cluster like any other. Its average hidden state still shows that it is different. That state
    misses a prompt in the usual style on an unknown subject, which lands between the training prompts.
    """

    centre: Tensor  # [d]
    axes: Tensor  # [d, p]
    points: Tensor  # [n, p]: the training prompts
    squares: Tensor  # [n]: their squared norms
    votes: Tensor  # [n, K]: their clusters, one-hot, or each expert's score gain on them
    general_centre: Tensor  # [g]
    whitening: Tensor  # [g, g]
    spread: Tensor  # [2]: a and b of `_spread`
    threshold: Tensor  # []
    nearest_weight: Tensor | None = None  # []: how much the distance to the nearest of `points` adds
    shortfall_weight: Tensor | None = None  # []: how much `_shortfall` adds

    def __call__(self, vectors: Tensor, novelty: NoveltyVectors, leading: Tensor | None = None) -> Decisions:
        """If `vectors` mix the turns of chats, the distance is that of their `leading` turns' own vectors."""
        if leading is not None and not torch.equal(leading, vectors):
            vote = self(vectors, novelty)
            return replace(self(leading, novelty), cluster=vote.cluster, confidence=vote.confidence)
        inputs = vectors, novelty.vectors, novelty.tokens, novelty.leeway
        if len(vectors) == 1 and vectors.is_cpu:  # for one prompt, torch's overhead per call would dominate
            found = _choose(_NUMPY, self._arrays, *(tensor.numpy(force=True) for tensor in inputs))
            return Decisions(*map(torch.from_numpy, found))
        return Decisions(*_choose(_TORCH, self, *inputs))

    @cached_property
    def _arrays(self) -> SimpleNamespace:
        arrays = {name: tensor.numpy() for name, tensor in self.tensors().items()}
        return SimpleNamespace(**{field.name: None for field in fields(self)} | arrays)

    def whiten(self, novelty: NoveltyVectors) -> Tensor:
        """Map to the space in which a vector's norm is its distance from the training prompts."""
        return _whiten(_TORCH, self, novelty.vectors, novelty.tokens)

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: tensor.contiguous() for name, tensor in values.items() if tensor is not None}

    def with_voters(self, vectors: Tensor) -> Self:
        """With these prompts for the stored ones, and no more of them. Each votes as its nearest one did.

        A cluster that gets none keeps its mean, so that its prompts do not go to another.
        """
        points = (F.normalize(vectors, dim=1) - self.centre) @ self.axes
        nearest = [torch.cdist(part, self.points).argmin(dim=1) for part in points.split(256)]
        votes, owners = self.votes[torch.cat(nearest)], self.votes.argmax(dim=1)
        for cluster in sorted({*owners.tolist()} - {*votes.argmax(dim=1).tolist()}):
            if (own := owners == cluster).sum() >= MIN_UNITS:
                points = torch.cat([points, self.points[own].mean(dim=0).expand(_VOTERS, -1)])
                votes = torch.cat([votes, self.votes[own].mean(dim=0).expand(_VOTERS, -1)])
        kept = _voters_to_keep(votes.argmax(dim=1), len(self.points))
        return replace(self, points=points[kept], squares=points[kept].square().sum(dim=1), votes=votes[kept])

    @classmethod
    def fit(
        cls,
        vectors: Tensor,
        votes: Tensor,
        novelty: NoveltyVectors,
        held_out: NoveltyVectors,
        false_alarms: float,
        max_rows: int | None = None,
        held_out_vectors: Tensor | None = None,
        are_predictions: bool = False,
    ) -> Self:
        """Fit on the training prompts. `held_out` has the novelty vectors of the validation split.

        With `max_rows`, the prompts must be in random order. With that split's pooled vectors too, a prompt's
        distance includes that from the nearest training prompt. If they `are_predictions` of unit vectors, it
        also includes their `_shortfall`.
        """
        if max_rows:
            kept = _voters_to_keep(votes.argmax(dim=1), max_rows)
            vectors, votes = vectors[kept], votes[kept]
        centre, _, directions = _principal_axes(vectors)
        axes = directions[:, -MAX_DIMENSIONS:]
        points = (F.normalize(vectors, dim=1) - centre) @ axes

        # Mahalanobis distance. The fewer rows there are per dimension, the less reliable small variances are,
        # so the higher their floor.
        general_centre, variances, directions = _principal_axes(novelty.vectors)
        floor = 0.1 * len(variances) / len(novelty.vectors) * variances.mean() + 1e-12
        whitening = directions / (variances + floor).sqrt()

        voting_tensors = centre, axes, points, points.square().sum(dim=1), votes
        head = cls(
            *voting_tensors, general_centre, whitening, torch.tensor([1.0, 0.0]), torch.tensor(torch.inf)
        )
        head = replace(head, spread=_spread(head.whiten(held_out).square().sum(dim=1), held_out.tokens))
        distances = head.whiten(held_out).norm(dim=1)
        if held_out_vectors is not None and len(distances) > 1:
            parts = held_out_vectors.split(256)
            nearest = torch.cat([_neighbors(_TORCH, head, part)[1].amin(dim=1) for part in parts]).sqrt()
            deviation, shortfall = distances.std(), _shortfall(held_out_vectors)
            if nearest.std() > _ROUNDING:  # all parts of the distance then vary equally
                weight = deviation / nearest.std()
                head, distances = replace(head, nearest_weight=weight), distances + weight * nearest
            if are_predictions and shortfall.std() > _ROUNDING:
                weight = deviation / shortfall.std()
                head, distances = replace(head, shortfall_weight=weight), distances + weight * shortfall
        return replace(head, threshold=conformal_threshold(distances / held_out.leeway, false_alarms))


def _voters_to_keep(clusters: Tensor, max_rows: int) -> Tensor:
    """The first rows, except that every cluster first gets enough of them to win a vote."""
    rank_in_cluster = F.one_hot(clusters).cumsum(dim=0).gather(1, clusters[:, None])[:, 0]
    return rank_in_cluster.clamp(max=_VOTERS + 1).argsort(stable=True)[:max_rows].sort().values


def conformal_threshold(held_out: Tensor, share: float) -> Tensor:
    """The threshold that a new value exceeds with probability at most `share`.

    It is infinite if there are too few held-out values to guarantee that.
    """
    rank = math.ceil((len(held_out) + 1) * (1 - share))
    limit = held_out.sort().values[rank - 1] if rank <= len(held_out) else torch.tensor(torch.inf)
    return limit * 1.001  # a margin, so that rounding cannot flag the prompt that set the threshold


def _spread(squares: Tensor, tokens: Tensor) -> Tensor:
    """Fit a and b, so that a prompt of n tokens is expected at `a + b / n` times the mean squared distance.

    An average of few states varies more than an average of many. Without this correction, all false alarms
    would be short prompts, and the threshold would be too wide for long out-of-distribution prompts.
    """
    if len(tokens.unique()) < 2 or not squares.any():
        return torch.tensor([1.0, 0.0])
    inverse = 1 / tokens
    covariances = torch.cov(torch.stack([inverse, squares / squares.mean()]))
    b = (covariances[0, 1] / covariances[0, 0]).clamp(min=0)
    # With a = 0, every prompt would count as far once it is long enough.
    b = b.clamp(max=(1 - _MIN_CONSTANT_SHARE) / inverse.mean())
    return torch.stack([1 - b * inverse.mean(), b])


def _principal_axes(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PCA of the normalised vectors: the mean, the variances in ascending order, and their directions."""
    unit = F.normalize(vectors, dim=1).double()
    variances, directions = torch.linalg.eigh(torch.cov(unit.T))
    return unit.mean(dim=0).float(), variances.clamp(min=0).float(), directions.float()


def _neighbors(ops: SimpleNamespace, head: Any, vectors: Any) -> tuple[Any, Any]:
    """The nearest training prompts, and their squared distances."""
    points = ops.product(_unit(vectors) - head.centre, head.axes)
    ranking = head.squares - 2 * ops.product(points, head.points.T)
    voters = ops.smallest(ranking, min(_VOTERS, len(head.points)))
    # Recompute the distances: the expanded form in `ranking` loses precision near zero, where an exact match
    # with a training prompt must outvote the others.
    return voters, ((head.points[voters] - points[:, None]) ** 2).sum(2)


def _choose(
    ops: SimpleNamespace, head: Any, vectors: Any, novelty: Any, tokens: Any, leeway: Any
) -> tuple[Any, ...]:
    voters, squares = _neighbors(ops, head, vectors)
    weights = 1 / (squares + 1e-12)
    tally = (weights[:, :, None] * head.votes[voters]).sum(1)
    distance = (_whiten(ops, head, novelty, tokens) ** 2).sum(1) ** 0.5
    if head.nearest_weight is not None:
        distance = distance + head.nearest_weight * ops.amax(weights, 1) ** -0.5
    if head.shortfall_weight is not None:
        distance = distance + head.shortfall_weight * _shortfall(vectors)
    distance = distance / leeway
    return tally.argmax(1), ops.amax(tally, 1) / tally.sum(1), distance, distance > head.threshold


def _shortfall(vectors: Any) -> Any:
    """A least-squares prediction of a unit vector is the shorter, the less sure it is."""
    return (1 - (vectors * vectors).sum(1) ** 0.5).clip(min=0)


def _unit(vectors: Any) -> Any:
    return vectors / ((vectors * vectors).sum(1)[:, None] + 1e-24) ** 0.5


def _whiten(ops: SimpleNamespace, head: Any, novelty: Any, tokens: Any) -> Any:
    expected = head.spread[0] + head.spread[1] / tokens[:, None]
    return ops.product(_unit(novelty) - head.general_centre, head.whitening) / expected**0.5
