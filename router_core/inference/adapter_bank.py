"""Apply all of a bundle's adapters in one flat batch, each to its own tokens.

PEFT switches adapters by modifying the model. That is not thread-safe, and it is not possible in the middle
of a forward pass.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load
from torch import Tensor

from router_core.bundle.folder import Bundle
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS


@dataclass(frozen=True)
class _Stack:
    """All adapters of one linear layer, concatenated along the rank dimension."""

    down: Tensor  # [R, in]
    up: Tensor  # [R, out], scaled
    owners: Tensor  # [R]: the expert of each row
    rows: dict[int, range]  # the rows of each expert


class AdapterBank:
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self._numbers = {expert.id: number for number, expert in enumerate(bundle.manifest.experts)}
        parts: dict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
        for expert, number in self._numbers.items():
            config = json.loads(bundle.read(f"experts/{expert}/{ADAPTER_CONFIG}"))
            weights = load(bundle.read(f"experts/{expert}/{ADAPTER_WEIGHTS}"))
            for key, down in weights.items():
                if key.endswith(".lora_A.weight"):
                    up = (
                        weights[key.replace(".lora_A.", ".lora_B.")].float()
                        * config["lora_alpha"]
                        / config["r"]
                    )
                    name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                    parts[name][number] = down.float().to(device), up.T.to(device)
        self._stacks = {name: _stack(pairs) for name, pairs in parts.items()}
        self._device = device
        self.select([], [])

    @property
    def modules(self) -> list[str]:
        """The dotted names of the linear layers that any expert adapts."""
        return list(self._stacks)

    def select(self, experts: Sequence[str | None], lengths: Sequence[int]) -> None:
        """Set the expert of each sequence in the batch. An id without an adapter gets the base model."""
        numbers = [self._numbers.get(expert or "", -1) for expert in experts]
        self._active = set(numbers)
        self._expert_per_token = None
        if len(self._active) > 1:
            self._expert_per_token = (
                torch.tensor(numbers).repeat_interleave(torch.tensor(lengths)).to(self._device)
            )

    def add(self, module: str, inputs: Tensor, outputs: Tensor) -> None:
        """Add the selected adapters' output to a linear layer's `outputs` [..., tokens, out], in place."""
        stack = self._stacks.get(module)
        used = [stack.rows[number] for number in self._active & stack.rows.keys()] if stack else []
        if stack and used:
            rows = slice(min(part.start for part in used), max(part.stop for part in used))
            hidden = inputs.float() @ stack.down[rows].T
            if self._expert_per_token is not None:
                hidden = hidden.where(self._expert_per_token[:, None] == stack.owners[rows], 0)
            outputs += hidden @ stack.up[rows]


def _stack(pairs: dict[int, tuple[Tensor, Tensor]]) -> _Stack:
    owners: list[int] = []
    rows = {}
    for number, (down, _) in pairs.items():
        rows[number] = range(len(owners), len(owners) + len(down))
        owners += [number] * len(down)
    downs, ups = (torch.cat(side) for side in zip(*pairs.values(), strict=True))
    return _Stack(downs, ups, torch.tensor(owners, device=downs.device), rows)
