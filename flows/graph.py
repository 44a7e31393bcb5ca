"""All that a study makes."""

from dataclasses import dataclass
from typing import Any, Self

from flows.cells import plan_cells
from flows.config import Until
from flows.labels import plan_tags
from flows.preflight import Plan
from flows.systems import System, baseline_systems, routed_systems
from tasks.head import Head
from tasks.partition import Points
from tasks.step import Step


@dataclass(frozen=True)
class Graph:
    tags: list[Step]
    cells: list[Head]
    systems: list[System]

    @classmethod
    def of(cls, plan: Plan, until: Until | None) -> Self:
        cells = plan_cells(plan)
        return cls(
            plan_tags(plan), cells, [] if until else [*routed_systems(plan, cells), *baseline_systems(plan)]
        )

    @property
    def maps(self) -> list[tuple[Step, dict[str, Any]]]:
        return [(Points(cell.partition.reduced), cell.partition.columns) for cell in self.cells]

    @property
    def goals(self) -> list[Step]:
        """The steps that every other one is an input of."""
        return [*self.tags, *self.cells, *(step for step, _ in self.maps), *(s.scores for s in self.systems)]
