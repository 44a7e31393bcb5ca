"""A linear map from the sentence encoder's vectors to the Funnel's targets.

It makes the encoder a fair baseline: like the Funnel, it then learns from the answers what a topic is.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

_RIDGE = 1.0


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [d, targets]
    bias: Tensor  # [targets]

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1) @ self.weight + self.bias

    @classmethod
    def fit(cls, vectors: Tensor, targets: Tensor) -> Self:
        """Ridge regression."""
        unit, targets = F.normalize(vectors, dim=1).double(), targets.double()
        centred = unit - unit.mean(dim=0)
        weight = torch.linalg.solve(
            centred.T @ centred + _RIDGE * torch.eye(unit.shape[1]), centred.T @ targets
        )
        return cls(weight.float().contiguous(), (targets.mean(dim=0) - unit.mean(dim=0) @ weight).float())
