"""Attention for batches that are packed into one row instead of padded.

Every layer except attention works token by token, so a batch can run as one flat row in any layout. Only
attention must know where each sequence is. It gets that from the `layout` argument passed to the model. This
goes through transformers' attention interface, so it does not depend on the model family.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

LAYOUT_ATTENTION = "funnel_router_layout"
Received = Callable[[slice, int], Tensor]  # `Attention.received`, for the queries and keys of one sequence


@dataclass(frozen=True)
class Attention:
    """One block's attention, on queries [B, heads, Q, D] and keys and values [B, key heads, K, D]."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor | None = None) -> Tensor:
        """Without `real`, attention is causal and the queries are the last tokens of the sequence.

        With `real`, a [B, K] mask that is false at padding, attention is bidirectional.
        """
        if self.softcap:  # the fused kernel does not support soft-capping
            return F.dropout(self.weights(q, k, real).to(v.dtype), self.dropout) @ _repeat_kv_heads(v, q)
        if q.is_cpu and q.requires_grad and q.dtype != torch.float32:
            return self(q.float(), k.float(), v.float(), real).to(v.dtype)  # a much faster backward pass
        queries, keys = q.shape[2], k.shape[2]
        plain = real is None and queries in (1, keys) and (self.window or keys) >= keys
        mask = None if plain else self._visible(q, k, real)
        return F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, plain and queries > 1, scale=self.scale, enable_gqa=True
        )

    def of_last_tokens(self, q: Tensor, k: Tensor, v: Tensor, distances: Tensor) -> Tensor:
        """One query [B, heads, D] per sequence. `distances` [B, 1, 1, K] are from it back to each key."""
        visible = (distances >= 0) & (distances < self.window) if self.window else distances >= 0
        q = q.unflatten(1, (k.shape[1], -1))  # the heads that share their keys act as several queries
        if self.softcap:
            return (self._softmax(q @ k.transpose(2, 3), visible).to(v.dtype) @ v).flatten(1, 2)
        return F.scaled_dot_product_attention(q, k, v, visible, scale=self.scale).flatten(1, 2)

    def received(self, q: Tensor, k: Tensor, span: slice, queries: int) -> Tensor:
        """The attention that each token of `span` gets, averaged over heads and the first `queries`."""
        weights = self.weights(q[:, :, span.start : queries], k[:, :, :queries])  # earlier ones give it none
        return weights[0, :, :, span].mean(dim=0).sum(dim=0) / queries

    def weights(self, q: Tensor, k: Tensor, real: Tensor | None = None) -> Tensor:
        """The attention probabilities [B, heads, Q, K] in float32. The fused kernel does not return them."""
        return self._softmax(q @ _repeat_kv_heads(k, q).transpose(2, 3), self._visible(q, k, real))

    def _softmax(self, products: Tensor, visible: Tensor) -> Tensor:
        scores = products.float() * self.scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        return scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)

    def _visible(self, q: Tensor, k: Tensor, real: Tensor | None) -> Tensor:
        positions = torch.arange(k.shape[2], device=k.device)
        distance = positions[-q.shape[2] :, None] - positions
        near = distance.abs() < (self.window or len(positions))
        return near & (distance >= 0 if real is None else real[:, None, None, :] | (distance == 0))


class Layout(Protocol):
    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Take q, k and v as [rows, heads, tokens, D] in this layout. Return [rows, tokens, heads, D]."""


def _repeat_kv_heads(shared: Tensor, q: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1)


def _layout_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,  # transformers builds no mask for a custom attention function
    *,
    layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    attention = Attention(scaling or query.shape[-1] ** -0.5, dropout, sliding_window, softcap)
    return layout.attend(module, attention, query, key, value), None


AttentionInterface.register(LAYOUT_ATTENTION, _layout_attention)
