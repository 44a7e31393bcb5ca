"""All that a study makes."""

from dataclasses import dataclass
from typing import Any, Self

from flows.cells import plan_cells, plan_partitions
from flows.config import Until
from flows.labels import plan_tags
from flows.planning.plan import Plan
from flows.systems import System, baseline_systems, routed_systems
from tasks.engine.step import Step
from tasks.stages.partition.clusters import Partition, Points
from tasks.stages.partition.head import FitHeadToClusters


@dataclass(frozen=True)
class Graph:
    tags: list[Step]
    cells: list[FitHeadToClusters]
    sweep: list[Partition]
    systems: list[System]

    @classmethod
    def of(cls, plan: Plan, until: Until | None) -> Self:
        cells = plan_cells(plan)
        sweep = [partition for partition in plan_partitions(plan) if partition.reduced.sweep]
        systems = [] if until else [*routed_systems(plan, cells), *baseline_systems(plan)]
        return cls(plan_tags(plan), cells, sweep, systems)

    @property
    def maps(self) -> list[tuple[Step, dict[str, Any]]]:
        return [(Points(cell.partition.reduced), cell.partition.columns) for cell in self.cells]

    @property
    def goals(self) -> list[Step]:
        """The steps that every other one is an input of."""
        maps, scores = (step for step, _ in self.maps), (system.scores for system in self.systems)
        return [*self.tags, *self.cells, *self.sweep, *maps, *scores]
