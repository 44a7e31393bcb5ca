"""The keys and values of the sequences that are being decoded.

Sequences of similar length share a slab, with one row each. So a decoding step copies nothing, and needs one
attention call per slab instead of one per sequence.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from router_core.backbone.attention import Attention
from router_core.inference.past import Past

_SLAB_TOKENS = 4096
_SHORTEST = 128


class Slab:
    def __init__(self, capacity: int, like: Past) -> None:
        self.capacity, self.size = capacity, max(1, _SLAB_TOKENS // capacity)
        self.parts: dict[Hashable, Tensor] = {  # each [rows, key heads, capacity, D]
            name: part.new_empty(self.size, part.shape[1], capacity, part.shape[3])
            for name, part in like.parts.items()
        }
        self.seats: WeakValueDictionary[int, Seat] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Seat:
    """A row of a slab. It is free again once nothing refers to it."""

    slab: Slab
    row: int

    def past(self, length: int) -> Past:
        return Past(length, {n: p[self.row : self.row + 1, :, :length] for n, p in self.slab.parts.items()})


class Slabs:
    def __init__(self) -> None:
        self._slabs: WeakSet[Slab] = WeakSet()

    def seat(self, past: Past) -> Seat:
        """Copy the keys and values into a row that has room for more."""
        capacity = max(_SHORTEST, 1 << past.length.bit_length())
        if capacity > _SLAB_TOKENS:  # it shares with no other, so doubling would only waste memory
            capacity = past.length + _SLAB_TOKENS // 4
        roomy = [slab for slab in self._slabs if slab.capacity == capacity and len(slab.seats) < slab.size]
        slab = max(roomy, key=lambda slab: len(slab.seats)) if roomy else Slab(capacity, past)
        self._slabs.add(slab)
        seat = Seat(slab, next(row for row in range(slab.size) if row not in slab.seats))
        slab.seats[seat.row] = seat
        for name, part in past.parts.items():
            slab.parts[name][seat.row, :, : past.length] = part[0]
            slab.parts[name][seat.row, :, past.length :] = 0  # a mask does not hide a NaN
        return seat


class SlabStep:
    """One new token for some rows of a slab."""

    def __init__(self, seats: Sequence[Seat], lengths: Sequence[int], places: Sequence[int]) -> None:
        """`lengths` count the earlier tokens. `places` say where each new token is in the model's batch."""
        self._slab, rows = seats[0].slab, [seat.row for seat in seats]
        device = next(iter(self._slab.parts.values())).device
        self._span, self._longest = slice(min(rows), max(rows) + 1), max(lengths) + 1
        self._rows, self._lengths, self.places = (
            torch.tensor(numbers, device=device)
            for numbers in ([r - min(rows) for r in rows], lengths, places)
        )
        # The rows between those of this step are computed too, and their results dropped.
        self._queries = self.places.new_zeros(max(rows) + 1 - min(rows)).index_put((self._rows,), self.places)
        ends = torch.zeros_like(self._queries).index_put((self._rows,), self._lengths)
        self._distances = ends[:, None, None, None] - torch.arange(self._longest, device=device)

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Take the whole batch's q, k and v as [tokens, heads, D]. Return the outputs at `places`."""
        if self.places.device != q.device:  # the model goes on there
            for name in ("_rows", "_lengths", "places", "_queries", "_distances"):
                setattr(self, name, getattr(self, name).to(q.device))
        keys, values = (self._slab.parts[block, name][self._span, :, : self._longest] for name in "kv")
        keys[self._rows, :, self._lengths] = k[self.places]
        values[self._rows, :, self._lengths] = v[self.places]
        return attention.of_last_tokens(q[self._queries], keys, values, self._distances)[self._rows]
