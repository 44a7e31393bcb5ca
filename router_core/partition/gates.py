"""Gates that route to experts added after the router was trained.

A Funnel discards everything except its training topics, so a new topic cannot simply join the vote. Instead,
each added expert gets a gate: a binary classifier on the novelty vector (see `NoveltyVectors`). A prompt that
no gate claims keeps exactly the route that it had.
"""

import math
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
    """A sample of a router's prompts, as vectors without text. They are the negatives for later gates."""

    whitened: Tensor  # [n, g]
    split: Tensor  # [n]: the index in SPLITS
    route: Tensor  # [n]: the cluster, or FALLBACK

    @classmethod
    def of(cls, whitened: Tensor, splits: list[Split], route: Tensor) -> Self:
        """Keeps only the first rows of each split, so the rows must be in random order."""
        split = torch.tensor([SPLITS.index(name) for name in splits])
        kept = torch.cat([(split == SPLITS.index(name)).nonzero()[:most, 0] for name, most in KEPT.items()])
        return cls(whitened[kept].half(), split[kept], route[kept])

    def rows(self, split: Split) -> Tensor:
        return self.split == SPLITS.index(split)

    def vectors(self, split: Split) -> Tensor:
        return self.whitened[self.rows(split)].float()


@dataclass(frozen=True)
class Gates:
    """The gates of m added experts, oldest first."""

    weights: Tensor  # [m, g]
    biases: Tensor  # [m]
    centres: Tensor  # [m, g]
    radii: Tensor  # [m]: a gate does not claim prompts that are farther than this from its centre

    def claims(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """Which gates claim each prompt, and their logits; both [B, m]."""
        logits = whitened @ self.weights.T + self.biases
        return (logits > 0) & (torch.cdist(whitened, self.centres) <= self.radii), logits

    def __call__(
        self, choices: Decisions, whitened: Tensor, clusters: int, limit: float = math.inf
    ) -> Decisions:
        """Apply the gates to the head's decisions. Gate j routes to expert number `clusters + j`.

        If several gates claim a prompt, the latest wins, because it was trained against the others' prompts.
        A claimed prompt is like its expert's rows, so its distance is at most the head's `limit`.
        """
        claims, logits = self.claims(whitened)
        last = (claims * torch.arange(claims.shape[1], device=claims.device)).amax(dim=1)
        claimed, confidence = claims.any(dim=1), logits.gather(1, last[:, None])[:, 0].sigmoid()
        return Decisions(
            (clusters + last).where(claimed, choices.cluster),
            confidence.where(claimed, choices.confidence),
            choices.distance.where(~claimed, choices.distance.clamp(max=limit)),
            choices.far & ~claimed,
        )

    @classmethod
    def fit(cls, old: Reference, new: Reference, max_moved: float, false_alarms: float) -> Self:
        """Fit one gate. Its threshold is 0.5, or higher so that at most `max_moved` of old prompts move."""
        from sklearn.linear_model import LogisticRegression  # a serving host may not have scikit-learn

        others, own = old.vectors("train"), new.vectors("train")
        vectors, labels = torch.cat([others, own]), torch.arange(len(others) + len(own)) >= len(others)
        model = LogisticRegression(C=0.01, class_weight="balanced", max_iter=1000).fit(vectors, labels)
        weights, bias = torch.tensor(model.coef_).float(), torch.tensor(model.intercept_).float()

        held_out = old.vectors("validation") if old.rows("validation").any() else others
        limit = (held_out @ weights.T + bias).quantile(1 - max_moved, interpolation="higher")
        centre = own.mean(dim=0, keepdim=True)
        # The whitening was fitted without the new training prompts, so they can calibrate the radius too.
        distances = (torch.cat([own, new.vectors("validation")]) - centre).norm(dim=1)
        radius = conformal_threshold(distances, false_alarms)
        radius = radius.clamp(max=1.001 * distances.max()) if false_alarms else radius
        return cls(weights, bias - (limit + 1e-3).clamp(min=0), centre, radius[None])
