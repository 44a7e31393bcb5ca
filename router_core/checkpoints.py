"""A training loop's whole state as safetensors, so that a killed one ends as an undisturbed one would."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor


class CheckpointStore(Protocol):
    """Holds one loop's latest checkpoint."""

    def read(self) -> bytes | None: ...

    def write(self, content: bytes) -> None: ...


class Checkpoints:
    def __init__(
        self,
        slot: CheckpointStore | None,
        seconds: float,
        weights: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._slot, self._seconds, self._weights, self._optimizer = slot, seconds, weights, optimizer
        self._device, self._saved = weights[0].device, time.monotonic()

    def save_if_due(self, position: dict[str, Any]) -> None:
        """`position` is whatever else the loop needs, as JSON."""
        if self._slot is None or time.monotonic() - self._saved < self._seconds:
            return
        tensors = {f"weight.{index}": weight.detach() for index, weight in enumerate(self._weights)}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        tensors["random"] = torch.get_rng_state()
        if self._device.type != "cpu":
            tensors["device_random"] = torch.get_device_module(self._device).get_rng_state(self._device)
        tensors["position"] = torch.frombuffer(bytearray(json.dumps(position).encode()), dtype=torch.uint8)
        self._slot.write(save(tensors))
        self._saved = time.monotonic()

    @torch.no_grad()
    def restore(self) -> dict[str, Any] | None:
        """Put back weights, optimiser and random state, and return the position, if there is a checkpoint."""
        if self._slot is None or (content := self._slot.read()) is None:
            return None
        tensors = load(content)
        for index, weight in enumerate(self._weights):
            weight.copy_(tensors[f"weight.{index}"])
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            if key.startswith("optimizer."):
                _, number, name = key.split(".")
                state[int(number)][name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})
        torch.set_rng_state(tensors["random"])
        if self._device.type != "cpu" and "device_random" in tensors:
            torch.get_device_module(self._device).set_rng_state(tensors["device_random"], self._device)
        return json.loads(tensors["position"].numpy().tobytes())
