"""Checkpoint a training loop as safetensors, so that a resumed run ends exactly like an uninterrupted one."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from safetensors.torch import load, save
from torch import Tensor

from router_core.team import TEAM


class CheckpointStore(Protocol):
    """Stores the latest checkpoint of one training loop."""

    def read(self) -> bytes | None: ...

    def write(self, content: bytes) -> None: ...


class Checkpoints:
    def __init__(
        self,
        store: CheckpointStore | None,
        seconds: float,
        weights: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._store, self._seconds, self._weights, self._optimizer = store, seconds, weights, optimizer
        self._device, self._last_saved = weights[0].device, time.monotonic()
        self._started = self._last_saved  # as if the loop had never stopped

    def save_if_due(self, position: dict[str, Any], now: bool = False) -> None:
        """Save if the interval has passed. `position` is any other loop state, as JSON-serialisable data."""
        is_due = now or time.monotonic() - self._last_saved >= self._seconds
        if self._store is None or not (is_due and TEAM.get().leads):
            return
        tensors = {f"weight.{index}": weight.detach() for index, weight in enumerate(self._weights)}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        tensors["random"] = torch.get_rng_state()
        if self._device.type != "cpu":
            tensors["device_random"] = torch.get_device_module(self._device).get_rng_state(self._device)
        tensors["seconds"] = torch.tensor(time.monotonic() - self._started)
        tensors["position"] = torch.frombuffer(bytearray(json.dumps(position).encode()), dtype=torch.uint8)
        self._store.write(save(tensors))
        self._last_saved = time.monotonic()

    @torch.no_grad()
    def restore(self) -> dict[str, Any] | None:
        """Restore the weights, optimiser and RNG state, and return the position. None if nothing is saved."""
        if self._store is None or (content := self._store.read()) is None:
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
        self._started -= float(tensors.get("seconds", 0))
        torch.set_rng_state(tensors["random"])
        if self._device.type != "cpu" and "device_random" in tensors:
            torch.get_device_module(self._device).set_rng_state(tensors["device_random"], self._device)
        return _position(tensors)


def saved_position(store: CheckpointStore) -> dict[str, Any] | None:
    return None if (content := store.read()) is None else _position(load(content))


def saved_seconds(store: CheckpointStore) -> float:
    """How long the loop has run so far."""
    return 0.0 if (content := store.read()) is None else float(load(content).get("seconds", 0))


def _position(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return json.loads(tensors["position"].numpy().tobytes())
