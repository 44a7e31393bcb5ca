"""The pooling methods without parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from router_core.backbone.tokens import TokenBatch

Pooler = Callable[[TokenBatch], Tensor]


def average_pool(tokens: TokenBatch) -> Tensor:
    """Eq. 1: the mean over the unpadded tokens."""
    return tokens.states.sum(dim=1) / tokens.real.sum(dim=1, keepdim=True)


def attention_pool(tokens: TokenBatch) -> Tensor:
    """Eq. 7 and 8: tokens weighted by their share of the attention that the span receives."""
    weights = tokens.received / tokens.received.sum(dim=1, keepdim=True)
    return torch.einsum("bt,btd->bd", weights, tokens.states)


FIXED_POOLERS: dict[str, Pooler] = {"average": average_pool, "attention": attention_pool}
