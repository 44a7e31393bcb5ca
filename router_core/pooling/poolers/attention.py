"""Attention pooling (eq. 7 and 8 of the paper)."""

import torch
from torch import Tensor


def attention_pool(states: Tensor, mask: Tensor, attention: Tensor) -> Tensor:
    """Weight each token by its share of the attention that the pooled tokens received."""
    weights = attention / attention.sum(dim=1, keepdim=True)
    return torch.einsum("bt,btd->bd", weights, states)
