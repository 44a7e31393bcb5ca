"""Apply any pooler from the table, in the same way in a study and in a served bundle."""

from inspect import signature

import torch
from torch import Tensor

from router_core.backbone.tokens import TokenBatch
from router_core.errors import InputError
from router_core.extensions import Extension
from router_core.pooling.poolers import has_weights


def reads_attention(pooler: Extension) -> bool:
    """Attention weights cost time and memory, so they are computed only for a pooler that asks for them.

    This needs no weights, so it is known before a pooler is fitted. `fit` itself gets only states.
    """
    loaded = pooler.load()
    pool = getattr(loaded, "forward", loaded.__call__ if has_weights(pooler) else loaded)
    return "attention" in signature(pool).parameters


class Pooler:
    def __init__(self, extension: Extension, weights: dict[str, Tensor] | None = None) -> None:
        self._extension = extension
        with extension.reporting_errors():
            self._pool = extension.load()(weights) if has_weights(extension) else extension.load()
        self.reads_attention = reads_attention(extension)

    @torch.no_grad()
    def __call__(self, tokens: TokenBatch) -> Tensor:
        """One vector per prompt, [B, width]."""
        extra = {"attention": tokens.received} if self.reads_attention else {}
        with self._extension.reporting_errors():
            vectors = self._pool(tokens.states, tokens.real, **extra)
        if not isinstance(vectors, Tensor) or vectors.shape[:-1] != tokens.states.shape[:1]:
            found = list(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise InputError(
                f"The pooler {self._extension.name} must return a tensor of shape "
                f"[{len(tokens.states)}, width] for states of shape {list(tokens.states.shape)}, not {found}."
            )
        return vectors.float()
