"""What `pipeline` returns."""

from dataclasses import dataclass

from router_core.evaluation.selection import SINGLE_ADAPTER
from tasks.engine.step import Columns, Step
from tasks.stages.evaluation.compute import Compute
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.budget import LoraTraining
from tasks.stages.experts.systems import System, TrainedAdapter
from tasks.stages.partition.clusters import Partition, Points
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.trunk import TrunkStep


@dataclass(frozen=True)
class Steps:
    """The steps whose results a study shows. The others, such as hidden states, are inputs of these."""

    trunk: TrunkStep | None
    partitions: list[Partition]
    heads: list[FitHeadToClusters]
    training: LoraTraining
    systems: list[System]
    scores: list[tuple[Scores, Columns]]
    tags: list[Step]

    @property
    def routed(self) -> System:
        """The first set of experts. `train` has only one."""
        return next(system for system in self.systems if system.columns["system"] == "routed")

    def scores_of(self, system: str) -> Scores:
        return next(scores for scores, columns in self.scores if columns["system"] == system)

    @property
    def adapters(self) -> list[tuple[TrainedAdapter, Columns]]:
        return [entry for system in self.systems for entry in system.adapters()]

    @property
    def single_adapter(self) -> System | None:
        return next((system for system in self.systems if system.columns["system"] == SINGLE_ADAPTER), None)

    @property
    def compute(self) -> list[tuple[Step, Columns]]:
        """What the experts and `single_adapter` took to train, if the run compares the two."""
        compared = ("routed", SINGLE_ADAPTER) if self.single_adapter else ()
        choices = {choice.setting: choice for choice in self.training.choices}
        return [
            (Compute(scores, choices), columns)
            for scores, columns in self.scores
            if columns["system"] in compared
        ]

    @property
    def maps(self) -> list[tuple[Step, Columns]]:
        """The two-dimensional maps for the report."""
        return [(Points(head.partition.reduced), head.partition.columns) for head in self.heads]

    @property
    def goals(self) -> list[Step]:
        """Building these builds the whole study."""
        last = (step for step, _ in (*self.maps, *self.scores, *self.compute))
        return [*self.tags, *self.heads, *self.partitions, *last]
