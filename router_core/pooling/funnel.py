"""The Funnel as the paper describes it (section 3.3): cross-attention onto 64, 16 and 1 learned queries."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SLOTS = (64, 16, 1)
HEADS = 4


class FunnelBlock(nn.Module):
    """Eq. 3 with 4 heads, then a 2-layer GELU MLP with a residual."""

    def __init__(self, slots: int, input_width: int, width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(slots, width) * 0.02)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(input_width, width)
        self.value = nn.Linear(input_width, width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, inputs: Tensor, real: Tensor | None) -> Tensor:
        """[B, T, d] to [B, slots, width]."""
        queries = self.query(self.queries).expand(len(inputs), -1, -1)
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (queries, self.key(inputs), self.value(inputs))
        )
        heads = F.scaled_dot_product_attention(q, k, v, None if real is None else real[:, None, None, :])
        latents = self.output(heads.transpose(1, 2).flatten(2))
        return latents + self.mlp(latents)


class Funnel(nn.Module):
    """The Funnel network. The student and the EMA teacher are each one instance."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        widths = (input_width, width, width)
        self.blocks = nn.ModuleList(FunnelBlock(s, d, width) for s, d in zip(SLOTS, widths, strict=True))

    @classmethod
    def from_weights(cls, weights: dict[str, Tensor]) -> Self:
        width, input_width = weights["blocks.0.key.weight"].shape
        with torch.device("meta"):
            funnel = cls(input_width, width)
        funnel.load_state_dict(weights, assign=True)
        return funnel

    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        """The latents after each block, [B, slots, width]. The last one's only slot is the routing vector."""
        latents = [self.blocks[0](states, real)]
        for block in self.blocks[1:]:
            latents.append(block(latents[-1], None))
        return latents
