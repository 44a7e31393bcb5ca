"""One bundle inside vLLM's worker: its router, its adapters and the hooks that apply them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from router_core.backbone.prompts import UserTurn
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import read_manifest
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.prefix_cache import PrefixCache
from router_core.inference.selector import Selector

# vLLM's linear layers, and the projections that are fused into each of them.
_FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}


class HostedBundle:
    def __init__(self, given: Mapping[str, Any], blocks: Any) -> None:
        """Weights that do not fit the model fail here. In a forward pass, that would stop vLLM."""
        bundle = Bundle(Path(given["bundle"]), read_manifest(Path(given["folder"])))
        device, layer = next(blocks.parameters()).device, bundle.manifest.routing.layer
        assert layer is not None
        self.block, self.trunk, self.reports = blocks[layer], bundle.trunk_id, given["reports"]
        self.selector = Selector(bundle, device, given["min_confidence"])
        self.bank, self.cache = AdapterBank(bundle, device), PrefixCache(given["cache_mb"])
        self.rotated: dict[str, Tensor] = {}
        self.hooks: list[RemovableHandle] = []

        states = torch.ones(2, self.block.self_attn.qkv_proj.input_size, device=device)
        self.selector.from_prefill(states, None, [UserTurn(slice(0, 2), "?")])
        self._linears, unmatched = {}, self.bank.shapes
        for number in range(0 if self.trunk else layer + 1, len(blocks)):
            for fused, parts in _FUSED.items():
                linear = blocks[number].get_submodule(fused)
                self._linears[linear] = names = [f"model.layers.{number}.{part}" for part in parts]
                for name, outputs in zip(names, linear.output_partition_sizes, strict=True):
                    if name in unmatched and unmatched[name][1:] == (linear.input_size, outputs):
                        del unmatched[name]
        if unmatched:
            raise ValueError(f"The plugin cannot adapt {min(unmatched)}. Use --vllm-routing outside.")

    def attach(self) -> None:
        if self.selector.needs_attention:
            self.hooks.append(self.block.self_attn.attn.register_forward_pre_hook(self._keep_rotated))
        for linear, names in self._linears.items():
            self.hooks.append(linear.register_forward_hook(partial(self._adapt, names)))

    def _keep_rotated(self, attention: Any, inputs: tuple[Tensor, ...]) -> None:
        """Save the queries and keys after RoPE, as [1, heads, tokens, D]."""
        for name, part in zip("qk", inputs, strict=False):
            self.rotated[name] = part.reshape(1, len(part), -1, attention.head_size).transpose(1, 2)

    def _adapt(
        self, names: list[str], linear: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]
    ) -> None:
        for name, part in zip(names, output[0].split(linear.output_partition_sizes, dim=-1), strict=True):
            self.bank.add(name, inputs[0], part)
