"""Apply all of a bundle's adapters in one flat batch, each to its own tokens.

PEFT switches adapters by modifying the model. That is not thread-safe, and it is not possible in the middle
of a forward pass.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from router_core.bundle.folder import Bundle
from router_core.errors import InputError
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, block_of


@dataclass(frozen=True)
class _Stack:
    """All adapters of one linear layer, concatenated along the rank dimension."""

    down: Tensor  # [R, in]
    up: Tensor  # [R, out], scaled
    users: Tensor  # [experts + 1, R]: the rows that each expert uses; the last line is the base model's
    rows: dict[int, range]  # the rows of each expert


class AdapterBank:
    def __init__(
        self,
        adapters: Bundle | Mapping[str, Path],
        device: torch.device,
        only: str | None = None,
        blocks: int | None = None,
    ) -> None:
        """`adapters` are a bundle's, or PEFT folders by id. Only the lowest `blocks` are adapted."""
        folders = adapters.adapter_folders() if isinstance(adapters, Bundle) else adapters

        def read(expert: str, name: str) -> bytes:
            if isinstance(adapters, Bundle):  # which checks the file's hash
                return adapters.read(f"experts/{expert}/{name}")
            return (folders[expert] / name).read_bytes()

        ids = [only] if only else list(folders)
        self._numbers = {expert_id: number for number, expert_id in enumerate(ids)}
        parts: dict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
        for expert, number in self._numbers.items():
            config, weights = json.loads(read(expert, ADAPTER_CONFIG)), load(read(expert, ADAPTER_WEIGHTS))
            for key, down in weights.items():
                if key.endswith(".lora_A.weight"):
                    up = (
                        weights[key.replace(".lora_A.", ".lora_B.")].float()
                        * config["lora_alpha"]
                        / config["r"]
                    )
                    name = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                    parts[name][number] = down.float().to(device), up.T.to(device)
        self._stacks = {
            name: _stack(pairs, len(ids))
            for name, pairs in parts.items()
            if blocks is None or block_of(name) < blocks
        }
        self._device = device
        self.select([], [])

    @property
    def modules(self) -> list[str]:
        """The dotted names of the linear layers that any expert adapts."""
        return list(self._stacks)

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        """By linear layer: the adapters' ranks together, and the numbers of its inputs and outputs."""
        return {name: (len(s.down), s.down.shape[1], s.up.shape[1]) for name, s in self._stacks.items()}

    def fits_into(self, other: "AdapterBank") -> bool:
        return (self.shapes, len(self._numbers)) == (other.shapes, len(other._numbers))

    def move_into(self, other: "AdapterBank") -> None:
        """Overwrite the other bank's tensors and use them from now on, as a CUDA graph recorded those."""
        for name, own in self._stacks.items():
            old = other._stacks[name]
            self._stacks[name] = _Stack(
                old.down.copy_(own.down), old.up.copy_(own.up), old.users.copy_(own.users), own.rows
            )

    def attach(self, model: torch.nn.Module) -> list[RemovableHandle]:
        """Hook into a transformers model."""

        def adapt(name: str, linear: torch.nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
            self.add(name, inputs[0], outputs)

        try:
            linears = {name: model.get_submodule(name) for name in self.modules}
        except AttributeError as error:
            raise InputError(f"An adapter has a module that the model lacks: {error}.") from None
        for name, linear in linears.items():  # a large model is on several devices
            own, device = self._stacks[name], next(linear.parameters()).device
            self._stacks[name] = _Stack(
                own.down.to(device), own.up.to(device), own.users.to(device), own.rows
            )
        return [linear.register_forward_hook(partial(adapt, name)) for name, linear in linears.items()]

    def select(self, experts: Sequence[str | None], lengths: Sequence[int]) -> None:
        """Set the expert of each sequence in the batch. An id without an adapter gets the base model."""
        numbers = self._numbers_of(experts)
        self._active = set(numbers)
        self._expert_per_token = None
        if len(self._active) > 1:
            self._expert_per_token = (
                torch.tensor(numbers).repeat_interleave(torch.tensor(lengths)).to(self._device)
            )

    def select_in(self, buffer: Tensor, experts: Sequence[str | None]) -> None:
        """Set the expert of each token in a way that a CUDA graph can record.

        `add` then runs the same operations for any experts, and reads them from the `buffer` on the device.
        """
        numbers = self._numbers_of(experts)
        buffer[: len(numbers)].copy_(torch.tensor(numbers, dtype=buffer.dtype), non_blocking=True)
        self._active, self._expert_per_token = set(self._numbers.values()), buffer

    def _numbers_of(self, experts: Sequence[str | None]) -> list[int]:
        return [self._numbers.get(expert or "", -1) for expert in experts]

    def add(self, module: str, inputs: Tensor, outputs: Tensor) -> None:
        """Add the selected adapters' output to a linear layer's `outputs` [..., tokens, out], in place."""
        stack = self._stacks.get(module)
        used = [stack.rows[number] for number in self._active & stack.rows.keys()] if stack else []
        if stack and used:
            rows = slice(min(part.start for part in used), max(part.stop for part in used))
            hidden = inputs.float() @ stack.down[rows].T
            if self._expert_per_token is not None:
                experts = self._expert_per_token[: hidden.shape[-2]].to(hidden.device)
                hidden = hidden.where(stack.users[experts, rows], 0)
            outputs += hidden @ stack.up[rows]


def _stack(pairs: dict[int, tuple[Tensor, Tensor]], experts: int) -> _Stack:
    """Equal adapters, such as every expert's copy of the trunk, are stored and computed once."""
    distinct: list[tuple[Tensor, Tensor]] = []
    rows: dict[int, range] = {}
    for number, pair in pairs.items():
        twin = next((other for other in rows if all(map(torch.equal, pairs[other], pair))), None)
        if twin is None:
            start = sum(len(down) for down, _ in distinct)
            distinct.append(pair)
        rows[number] = range(start, start + len(pair[0])) if twin is None else rows[twin]
    downs, ups = (torch.cat(side) for side in zip(*distinct, strict=True))
    users = torch.zeros(experts + 1, len(downs), dtype=torch.bool)
    for number, own in rows.items():
        users[number, own.start : own.stop] = True
    return _Stack(downs, ups, users.to(downs.device), rows)
