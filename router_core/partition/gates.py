"""Room for experts that are added to a finished router.

A Funnel discards all but its training topics, so a new topic cannot simply join the vote. Each added expert
gets a gate on the general vector. A prompt that no gate claims keeps exactly the route that it had.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from router_core.data.sample import SPLITS, Split
from router_core.partition.head import Decisions, conformal_threshold

FALLBACK = -1
KEPT = {"train": 2000, "validation": 500, "test": 500}


@dataclass(frozen=True)
class Reference:
    """Some of a router's prompts, without their text: what a later expert must be told apart from."""

    whitened: Tensor  # [n, g]
    split: Tensor  # [n]: the index in SPLITS
    route: Tensor  # [n]: the cluster, or FALLBACK

    @classmethod
    def of(cls, whitened: Tensor, splits: list[Split], route: Tensor) -> Self:
        """Keeps the first rows of each split, so they must come in a random order."""
        split = torch.tensor([SPLITS.index(name) for name in splits])
        kept = torch.cat([(split == SPLITS.index(name)).nonzero()[:most, 0] for name, most in KEPT.items()])
        return cls(whitened[kept].half(), split[kept], route[kept])

    def rows(self, split: Split) -> Tensor:
        return self.split == SPLITS.index(split)

    def vectors(self, split: Split) -> Tensor:
        return self.whitened[self.rows(split)].float()


@dataclass(frozen=True)
class Gates:
    """For m added experts, oldest first."""

    weights: Tensor  # [m, g]
    biases: Tensor  # [m]
    centres: Tensor  # [m, g]
    radii: Tensor  # [m]: beyond its radius a prompt is foreign to the added expert too

    def claims(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Which gates claim each prompt, and their logits; both [B, m]."""
        logits = whitened @ self.weights.T + self.biases
        return (logits > 0) & (torch.cdist(whitened, self.centres) <= self.radii), logits

    def __call__(self, choices: Decisions, whitened: Tensor, clusters: int) -> Decisions:
        """Gate j's expert is number `clusters + j`. A later gate wins, having seen the others' prompts."""
        claims, logits = self.claims(whitened)
        last = (claims * torch.arange(claims.shape[1], device=claims.device)).amax(dim=1)
        claimed, confidence = claims.any(dim=1), logits.gather(1, last[:, None])[:, 0].sigmoid()
        return Decisions(
            (clusters + last).where(claimed, choices.cluster),
            confidence.where(claimed, choices.confidence),
            choices.distance,
            choices.far & ~claimed,
        )

    @classmethod
    def fit(cls, old: Reference, new: Reference, max_moved: float, false_alarms: float) -> Self:
        """One gate. It opens at even odds, or where it takes no more than `max_moved` of the old prompts."""
        from sklearn.linear_model import LogisticRegression  # a serving host need not have it

        others, own = old.vectors("train"), new.vectors("train")
        vectors, labels = torch.cat([others, own]), torch.arange(len(others) + len(own)) >= len(others)
        model = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000).fit(vectors, labels)
        weights, bias = torch.tensor(model.coef_).float(), torch.tensor(model.intercept_).float()

        held_out = old.vectors("validation") if old.rows("validation").any() else others
        limit = (held_out @ weights.T + bias).quantile(1 - max_moved, interpolation="higher")
        centre = own.mean(dim=0, keepdim=True)
        # The whitening never saw the new training prompts, so they calibrate the radius as well as any.
        distances = (torch.cat([own, new.vectors("validation")]) - centre).norm(dim=1)
        radius = conformal_threshold(distances, false_alarms)
        radius = radius.clamp(max=1.001 * distances.max()) if false_alarms else radius
        return cls(weights, bias - (limit + 1e-3).clamp(min=0), centre, radius[None])
