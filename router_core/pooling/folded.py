"""The trained Funnel, rearranged for inference. It gives the same result without projecting any token.

The queries are constants, so a head's scores q.(W x + b) are (q W).x plus a constant that the softmax
ignores. And the weights sum to one, so the value projection can follow the weighted sum.
"""

import torch
from torch import Tensor, nn

from router_core.backbone.tokens import TokenBatch
from router_core.pooling.funnel import HEADS, Funnel, FunnelBlock


class FoldedBlock(nn.Module):
    probes: Tensor  # [heads x slots, d]
    value_weight: Tensor  # [heads, D, d]
    value_bias: Tensor  # [width]

    @torch.no_grad()
    def __init__(self, block: FunnelBlock) -> None:
        super().__init__()
        queries = block.query(block.queries).unflatten(1, (HEADS, -1))  # [slots, heads, D]
        keys = block.key.weight.unflatten(0, (HEADS, -1))  # [heads, D, d]
        probes = torch.einsum("she,hed->hsd", queries, keys) * queries.shape[-1] ** -0.5
        self.register_buffer("probes", probes.flatten(0, 1))
        self.register_buffer("value_weight", block.value.weight.detach().unflatten(0, (HEADS, -1)))
        self.register_buffer("value_bias", block.value.bias.detach())
        self.output, self.mlp = block.output, block.mlp

    def forward(self, inputs: Tensor, real: Tensor | None) -> Tensor:
        scores = (inputs @ self.probes.T).transpose(1, 2)  # [B, heads x slots, T]
        if real is not None:
            scores = scores.masked_fill(~real[:, None, :], -torch.inf)
        mixed = (scores.softmax(dim=-1) @ inputs).unflatten(1, (HEADS, -1))  # [B, heads, slots, d]
        values = torch.einsum("bhsd,hed->bshe", mixed, self.value_weight).flatten(2) + self.value_bias
        latents = self.output(values)
        return latents + self.mlp(latents)


class FoldedFunnel(nn.Module):
    def __init__(self, funnel: Funnel) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(FoldedBlock(b) for b in funnel.blocks if isinstance(b, FunnelBlock))

    def forward(self, tokens: TokenBatch) -> Tensor:
        return self.pool(tokens.states, tokens.real)

    @torch.no_grad()
    def pool(self, states: Tensor, real: Tensor) -> Tensor:
        """The routing vectors, [B, width]."""
        latents = self.blocks[0](states, real)
        for block in self.blocks[1:]:
            latents = block(latents, None)
        return latents[:, 0]
