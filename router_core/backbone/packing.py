"""Run a batch without padding, computing what its sequences share only once.

In a causal model a token's state depends only on the tokens before it. So a batch is laid out as a prefix
tree in one flat row: the template's fixed prefix, and any other common opening, appears once. Every layer
but attention works token by token and runs on that row as it is. Attention alone spreads the row back into
sequences, through transformers' attention interface, which keeps this independent of the model family.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

PACKED_ATTENTION = "funnel_router_packed"


@dataclass
class Packing:
    """B sequences of at most T tokens, held in N slots."""

    input_ids: Tensor  # [1, N], or [B, T] for an encoder
    position_ids: Tensor | None  # like input_ids
    slots: Tensor  # [B, T]: the slot of each token
    owners: Tensor  # [N]: for each slot, one of its places in the flattened [B, T]
    real: Tensor  # [B, T]: false at padding
    causal: bool
    record: bool = False
    """Whether attention should fill in `received`. It is set around single blocks."""
    received: Tensor = field(init=False)  # [B, T]: the attention that each token receives (eq. 5 and 6)

    @classmethod
    def tree(cls, sequences: Sequence[list[int]], device: torch.device) -> Self:
        """Pack for a causal model."""
        longest = max(map(len, sequences))
        children: dict[tuple[int, int], int] = {}
        tokens: list[int] = []
        owners, paths = [], []
        for row, sequence in enumerate(sequences):
            slot, path = -1, []
            for position, token in enumerate(sequence):
                slot = children.setdefault((slot, token), len(tokens))
                if slot == len(tokens):
                    tokens.append(token)
                    owners.append(row * longest + position)
                path.append(slot)
            paths.append(path)
        slots, places = _pad(paths, -1, device), torch.tensor(owners, device=device)
        input_ids = torch.tensor([tokens], device=device)
        return cls(input_ids, (places % longest)[None], slots.clamp(min=0), places, slots >= 0, causal=True)

    @classmethod
    def padded(cls, sequences: Sequence[list[int]], pad_id: int, device: torch.device) -> Self:
        """Pack for an encoder, where every token sees the whole sequence and nothing can be shared."""
        ids = _pad(sequences, -1, device)
        places = torch.arange(ids.numel(), device=device)
        return cls(ids.where(ids >= 0, pad_id), None, places.view_as(ids), places, ids >= 0, causal=False)

    def model_inputs(self) -> dict[str, Any]:
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "use_cache": False,
            "packing": self,
        }

    def spread(self, values: Tensor) -> Tensor:
        """From the model's layout [rows, tokens, ...] to [B, T, ...]."""
        return values.flatten(0, 1).index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def visible(self, window: int | None) -> Tensor:
        """Which keys each query may see, broadcastable to [B, heads, T, T]."""
        positions = torch.arange(self.slots.shape[1], device=self.slots.device)
        distance = positions[:, None] - positions
        near = distance.abs() < (window or len(positions))
        if self.causal:  # padding follows the real tokens, so none of them can see it
            return near & (distance >= 0)
        return near & (self.real[:, None, None, :] | (distance == 0))


def _pad(rows: Sequence[list[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [rows, heads, tokens, D]
    key: Tensor,  # [rows, key heads, tokens, D]
    value: Tensor,
    attention_mask: None,  # transformers builds none for an attention function that it does not know
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    q, k, v = (packing.spread(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
    scale = scaling or q.shape[-1] ** -0.5

    if packing.record or softcap:
        # The fused kernel neither returns its weights nor caps its scores.
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
        scores = (q @ k.transpose(2, 3)).float() * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = scores.masked_fill(~packing.visible(sliding_window), -torch.inf).softmax(dim=-1)
        if packing.record:
            queries = packing.real / packing.real.sum(dim=1, keepdim=True)
            packing.received = torch.einsum("bq,bqk->bk", queries, weights.mean(dim=1))
        output = F.dropout(weights.to(v.dtype), dropout) @ v
    else:
        plain = packing.causal and (sliding_window is None or sliding_window >= q.shape[2])
        mask = None if plain else packing.visible(sliding_window)
        output = F.scaled_dot_product_attention(q, k, v, mask, dropout, plain, scale=scale, enable_gqa=True)

    by_slot = output.transpose(1, 2).flatten(0, 1).index_select(0, packing.owners)
    return by_slot.unflatten(0, packing.input_ids.shape), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
