"""The processes that do one task together. Each runs the same code, on its own share of the rows."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Team:
    """By default, one process alone. Every method but `share` waits until all members have called it."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes to the workspace."""
        return self.rank == 0

    def share(self, costs: Sequence[float]) -> list[int]:
        """The places of this member's items. Each item, costliest first, goes to whoever has the least."""
        loads, own = [0.0] * self.size, []
        for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
            member = loads.index(min(loads))
            loads[member] += costs[place]
            if member == self.rank:
                own.append(place)
        return sorted(own)

    def gather(self, value: T) -> list[T]:
        """Every member's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value, for a decision that each would make differently, as by its own clock."""
        return self.gather(value)[0]

    def map(
        self, work: Callable[[list[T]], Sequence[R]], items: Sequence[T], costs: Sequence[float]
    ) -> list[R]:
        """Each member does the `work` on its share of the items. All get all results, in order."""
        own = self.share(costs)
        found = dict(zip(own, work([items[place] for place in own]) if own else (), strict=True))
        by_place = {place: result for part in self.gather(found) for place, result in part.items()}
        return [by_place[place] for place in range(len(items))]

    def add_up(self, weights: Sequence[Tensor], loss: float) -> float:
        """Give each weight the sum of all members' gradients, in one exchange. Returns the losses' sum."""
        if self.size == 1:
            return loss
        device = "cuda" if dist.get_backend() == "nccl" else "cpu"
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        flat = torch.cat([part.flatten().to(device) for part in [*parts, torch.tensor(loss)]])
        dist.all_reduce(flat)
        for weight, total in zip(weights, flat[:-1].split([*map(torch.numel, weights)]), strict=True):
            weight.grad = total.view_as(weight).to(weight)
        return float(flat[-1])


_ALONE = Team()
TEAM: ContextVar[Team] = ContextVar("team", default=_ALONE)
