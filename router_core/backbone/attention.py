"""Attention for batches that are packed into one row instead of padded.

Every layer except attention works token by token, so a batch can run as one flat row in any layout. Only
attention must know where each sequence is. It gets that from the `layout` argument passed to the model. This
goes through transformers' attention interface, so it does not depend on the model family.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

LAYOUT_ATTENTION = "funnel_router_layout"
Received = Callable[[slice, int], Tensor]  # `Attention.received`, for the queries and keys of one sequence
QUERIES_PER_CALL = 512  # where a mask or the scores must be written out
# Up to this length, bfloat16 scores take about the memory of float32 queries, keys and values.
SHORT_SEQUENCE = 256
_FLASH_HEAD = 256  # the largest head size of Flash Attention
_WITHOUT_EFFECT = ("position_ids", "cache_position")  # only other kernels read these


@dataclass(frozen=True)
class Attention:
    """One block's attention, on queries [B, heads, Q, D] and keys and values [B, key heads, K, D]."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """Per head, the score of a key without a value."""

    @property
    def _fusable(self) -> bool:
        return not self.softcap and self.sinks is None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor | None = None) -> Tensor:
        """Without `real`, attention is causal and the queries are the last tokens of the sequence.

        With `real`, a [B, K] mask that is false at padding, attention is bidirectional.
        """
        queries, keys = q.shape[2], k.shape[2]
        maskless = self._fusable and real is None and queries in (1, keys) and (self.window or keys) >= keys
        if not maskless and real is None and queries > QUERIES_PER_CALL:
            return torch.cat([*self._in_parts(q, k, v)], dim=2)
        if not self._fusable:
            return F.dropout(self.weights(q, k, real).to(v.dtype), self.dropout) @ _repeat_kv_heads(v, q)
        if q.is_cpu and q.requires_grad and q.dtype != torch.float32:
            # The fused kernel's backward pass is slow in bfloat16. Both of these are much faster.
            if maskless and queries == keys <= SHORT_SEQUENCE:
                return self._by_products(q, k, v)
            return self(q.float(), k.float(), v.float(), real).to(v.dtype)
        flash = maskless and q.dtype != torch.float32 and q.shape[3] == v.shape[3] <= _FLASH_HEAD
        if q.is_cuda and not flash:  # only Flash Attention shares key heads
            k, v = _repeat_kv_heads(k, q), _repeat_kv_heads(v, q)
        mask = None if maskless else self._visible(q, k, real)
        return F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, maskless and queries > 1, scale=self.scale, enable_gqa=True
        )

    def _by_products(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention with the scores written out. Heads that share their keys act as more queries."""
        tokens, sharing = q.shape[2], q.shape[1] // k.shape[1]
        future = q.new_full((tokens, tokens), -torch.inf).triu_(1).repeat(sharing, 1)
        queries = q.reshape(-1, sharing * tokens, q.shape[3])
        scores = torch.baddbmm(future, queries, k.flatten(0, 1).mT, alpha=self.scale)
        return (F.dropout(scores.softmax(dim=-1), self.dropout) @ v.flatten(0, 1)).view(*q.shape[:3], -1)

    def _in_parts(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
        position = k.shape[2] - q.shape[2]
        for part in q.split(QUERIES_PER_CALL, dim=2):
            seen = slice(max(0, position + 1 - self.window) if self.window else 0, position + part.shape[2])
            yield self(part, k[:, :, seen], v[:, :, seen])
            position = seen.stop

    def of_last_tokens(self, q: Tensor, k: Tensor, v: Tensor, distances: Tensor) -> Tensor:
        """One query [B, heads, D] per sequence. `distances` [B, 1, 1, K] are from it back to each key."""
        visible = (distances >= 0) & (distances < self.window) if self.window else distances >= 0
        q = q.unflatten(1, (k.shape[1], -1))  # the heads that share their keys act as several queries
        if not self._fusable:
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
        scores = scores.masked_fill(~visible, -torch.inf)
        if self.sinks is None:
            return scores.softmax(dim=-1)
        sinks = self.sinks.float().view(scores.shape[1], -1, 1)
        return (scores - scores.logsumexp(dim=-1, keepdim=True).logaddexp(sinks)).exp()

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
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    if unknown := [
        n for n, given in unused.items() if isinstance(given, Tensor) and n not in _WITHOUT_EFFECT
    ]:
        raise NotImplementedError(f"attention with {unknown[0]}")
    attention = Attention(scaling or query.shape[-1] ** -0.5, dropout, sliding_window, softcap, s_aux)
    return layout.attend(module, attention, query, key, value), None


@contextmanager
def using_attention(model: Any, name: str = LAYOUT_ATTENTION) -> Iterator[None]:
    text = model.config.get_text_config()
    stock, text._attn_implementation = text._attn_implementation, name
    try:
        yield
    finally:
        text._attn_implementation = stock


AttentionInterface.register(LAYOUT_ATTENTION, _layout_attention)
