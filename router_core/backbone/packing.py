"""Run a batch without padding, and compute shared prefixes only once.

In a causal model, a token's state depends only on the tokens before it. So a batch is laid out as a prefix
tree in one flat row: the template's fixed prefix, and any other common prefix, appears once. `packing_fault`
checks that a model gives the same states that way.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from router_core.backbone.attention import Attention, using_attention
from router_core.backbone.batching import LONG_PREFIX
from router_core.backbone.blocks import BlockOutput, StopForward, block_tensor

_QUANTILE = 0.8  # of the tokens' errors. In a mixture, rounding sends a few tokens to other experts
# The relative error of one block's states. Rounding alone gives about 1e-6, and 5e-3 in bfloat16.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2, torch.float16: 4e-2}


@dataclass
class Packing:
    """B sequences of at most T tokens, stored in N slots. Tokens of a shared prefix share their slots."""

    input_ids: Tensor  # [1, N], or [B, T] if padded
    position_ids: Tensor | None  # like input_ids
    slots: Tensor  # [B, T]: the slot of each token
    owners: Tensor  # [N]: for each slot, one of its positions in the flattened [B, T]
    real: Tensor  # [B, T]: false at padding
    causal: bool
    owned: list[range] | None = None
    """If long prefixes are shared: the positions of each sequence that no earlier sequence has."""
    unpacked: bool = False
    """Whether the model runs with its own attention."""
    record: bool = False
    """Whether attention should fill in `received`. Hooks turn it on for individual blocks."""
    received: Tensor | None = None  # [B, T]: the attention that each token receives (eq. 5 and 6)

    @classmethod
    def tree(cls, sequences: Sequence[list[int]], device: torch.device) -> Self:
        """Pack for a causal model."""
        longest = max(map(len, sequences))
        children: dict[tuple[int, int], int] = {}
        tokens: list[int] = []
        owners, paths, owned = [], [], []
        for row, sequence in enumerate(sequences):
            slot, path, earlier = -1, [], len(tokens)
            for position, token in enumerate(sequence):
                slot = children.setdefault((slot, token), len(tokens))
                if slot == len(tokens):
                    tokens.append(token)
                    owners.append(row * longest + position)
                path.append(slot)
            paths.append(path)
            owned.append(range(len(sequence) - (len(tokens) - earlier), len(sequence)))
        slots, places = _pad(paths, -1, device), torch.tensor(owners, device=device)
        input_ids = torch.tensor([tokens], device=device)
        long = sum(own.start for own in owned) > LONG_PREFIX * len(owned)
        positions = (places % longest)[None]
        return cls(
            input_ids, positions, slots.clamp(min=0), places, slots >= 0, True, owned if long else None
        )

    @classmethod
    def padded(
        cls, sequences: Sequence[list[int]], pad_id: int, device: torch.device, causal: bool, unpacked: bool
    ) -> Self:
        """For an encoder, where every token sees the whole sequence, and for the unpacked path."""
        ids = _pad(sequences, -1, device)
        places = torch.arange(ids.numel(), device=device)
        return cls(
            ids.where(ids >= 0, pad_id),
            None,
            places.view_as(ids),
            places,
            ids >= 0,
            causal,
            unpacked=unpacked,
        )

    def model_inputs(self) -> dict[str, Any]:
        if self.unpacked:  # a causal model never sees the padding, so it needs no mask
            mask = {} if self.causal else {"attention_mask": self.real.long()}
            return {"input_ids": self.input_ids, "use_cache": False, **mask}
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            "use_cache": False,
            "layout": self,
        }

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.slots.device != q.device:  # the model goes on there
            self.slots, self.owners, self.real = (
                t.to(q.device) for t in (self.slots, self.owners, self.real)
            )
        if self.owned:
            return self._attend_once(self.owned, attention, q, k, v)
        q, k, v = (self._spread(part.transpose(1, 2)).transpose(1, 2) for part in (q, k, v))
        # Padding is on the right, so causal attention never sees it.
        real = None if self.causal else self.real
        if self.record:
            self.receive(attention.weights(q, k, real))
        by_slot = attention(q, k, v, real).transpose(1, 2).flatten(0, 1).index_select(0, self.owners)
        return by_slot.unflatten(0, self.input_ids.shape)

    def receive(self, weights: Tensor) -> None:
        """Fill in `received` from the padded batch's attention probabilities [B, heads, T, T]."""
        queries = (self.real / self.real.sum(dim=1, keepdim=True)).to(weights.device)
        self.received = torch.einsum("bq,bqk->bk", queries, weights.mean(dim=1))

    def _attend_once(
        self, owned: list[range], attention: Attention, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Sequence by sequence, with only the queries that it owns. Padded, each would repeat its prefix."""
        outputs, weights = [], []
        for slots, own, queries in zip(self.slots, owned, q.split([*map(len, owned)], dim=2), strict=True):
            if own:
                keys, values = (part.index_select(2, slots[: own.stop]) for part in (k, v))
                outputs.append(attention(queries, keys, values))
                if self.record:
                    by_query = attention.weights(queries, keys)[0].mean(dim=0)
                    weights.append(F.pad(by_query, (0, len(slots) - own.stop)))
        if self.record:
            shares = self.real / self.real.sum(dim=1, keepdim=True)
            by_slot = shares.new_zeros(len(owned), q.shape[2]).scatter_add(1, self.slots, shares)
            self.received = by_slot @ torch.cat(weights)
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def _spread(self, values: Tensor) -> Tensor:
        """Unpack values from the model's [rows, tokens, ...] layout to [B, T, ...]."""
        return values.flatten(0, 1).index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)


def _pad(rows: Sequence[list[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)


@dataclass
class _Watched:
    """A layout that notes the window of each attention call."""

    packing: Packing
    windows: list[int | None] = field(default_factory=list)

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.windows.append(attention.window)
        return self.packing.attend(block, attention, q, k, v)


@torch.no_grad()
def packing_fault(
    model: Any, blocks: torch.nn.ModuleList, windowed: list[bool], packed: Packing, unpacked: Packing
) -> str | None:
    """What is wrong with the packed path, if anything. Both batches hold the same sequences."""
    expected: list[Tensor] = []
    errors: list[float] = []
    layout = _Watched(packed)

    def compare(number: int, states: Tensor) -> None:
        owners, real = packed.owners.to(states.device), packed.real.to(states.device)
        right = expected[number].flatten(0, 1)[owners].view_as(states)
        error = (states - right).float().norm(dim=-1) / right.float().norm(dim=-1).clamp(min=1e-9)
        errors.append(error.flatten()[real.flatten()[owners]].quantile(_QUANTILE).item())
        states.copy_(right)  # so that rounding errors do not add up over the blocks

    _run(model, blocks, unpacked.model_inputs(), lambda _, states: expected.append(states.clone()))
    try:
        with using_attention(model):
            _run(model, blocks, packed.model_inputs() | {"layout": layout}, compare)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any model's code runs here
        return f"it fails on a packed batch ({type(error).__name__})"
    if len(layout.windows) != len(blocks):
        return "its blocks do not each have one attention layer"
    # The sequences are too short to show a missing window.
    if any(wanted and not given for wanted, given in zip(windowed, layout.windows, strict=False)):
        return "it applies its sliding window only through a mask"
    if wrong := [error for error in errors if not error <= _TOLERANCE[model.dtype]]:
        return f"a packed batch gives other states (relative error {max(wrong):.2g})"
    return None


def _run(
    model: Any, blocks: torch.nn.ModuleList, inputs: dict[str, Any], see: Callable[[int, Tensor], None]
) -> None:
    def after(number: int, block: Any, arguments: Any, output: BlockOutput) -> None:
        see(number, block_tensor(output))
        if number == len(blocks) - 1:
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(after, number)))
        model(**inputs)
