"""The layout of one forward pass: one flat row, with parts of prompts next to single decoded tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.attention import Attention, Received
from router_core.inference.past import Past
from router_core.inference.slabs import Seat, Slab, SlabStep


@dataclass(frozen=True)
class Stretch:
    """The new tokens of one sequence. With a `seat`, it is one token, and the keys and values are there."""

    ids: list[int]
    past: Past
    seat: Seat | None = None
    keeps_queries: bool = False
    """Whether to add the queries to `past`, in the blocks where the layout is told to `record`."""


@dataclass
class StepLayout:
    stretches: Sequence[Stretch]
    device: torch.device
    record: bool = False
    received: dict[Past, Received] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.lengths = [len(stretch.ids) for stretch in self.stretches]
        self.ends = list(accumulate(self.lengths))
        seated: dict[Slab, list[tuple[Seat, int, int]]] = defaultdict(list)
        for stretch, end in zip(self.stretches, self.ends, strict=True):
            if stretch.seat:
                seated[stretch.seat.slab].append((stretch.seat, stretch.past.length, end - 1))
        self._slabs = [SlabStep(*zip(*rows, strict=True)) for rows in seated.values()]

    def model_inputs(self) -> dict[str, Any]:
        ids = [token for stretch in self.stretches for token in stretch.ids]
        positions = [s.past.length + place for s in self.stretches for place in range(len(s.ids))]
        return {
            "input_ids": torch.tensor([ids], device=self.device),
            "position_ids": torch.tensor([positions], device=self.device),
            "use_cache": False,
            "layout": self,
        }

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = v.new_empty(q.shape[2], q.shape[1], v.shape[3])
        for slab in self._slabs:
            attended = slab.attend(block, attention, *(p[0].transpose(0, 1) for p in (q, k, v)))
            output[slab.places] = attended
        for stretch, end in zip(self.stretches, self.ends, strict=True):
            if not stretch.seat:
                own, past = slice(end - len(stretch.ids), end), stretch.past
                keys, values = (
                    past.extend((block, "k"), k[:, :, own]),
                    past.extend((block, "v"), v[:, :, own]),
                )
                if self.record and stretch.keeps_queries:
                    self.received[past] = partial(attention.received, past.extend("q", q[:, :, own]), keys)
                output[own] = attention(q[:, :, own], keys, values)[0].transpose(0, 1)
        return output[None]
