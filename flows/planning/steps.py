"""What `pipeline` returns."""

from dataclasses import dataclass

from tasks.engine.step import Columns, Step
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.systems import LoraTraining, System
from tasks.stages.partition.clusters import Partition, Points
from tasks.stages.partition.head import FitHeadToClusters


@dataclass(frozen=True)
class Steps:
    """The steps whose results a study shows. The others, such as hidden states, are inputs of these."""

    partitions: list[Partition]
    heads: list[FitHeadToClusters]
    training: LoraTraining
    systems: list[System]
    scores: list[tuple[Scores, Columns]]
    tags: list[Step]

    @property
    def adapters(self) -> list[tuple[Adapter, Columns]]:
        return [entry for system in self.systems for entry in system.adapters()]

    @property
    def maps(self) -> list[tuple[Step, Columns]]:
        """The two-dimensional maps for the report."""
        return [(Points(head.partition.reduced), head.partition.columns) for head in self.heads]

    @property
    def goals(self) -> list[Step]:
        """Building these builds the whole study."""
        last = (step for step, _ in (*self.maps, *self.scores))
        return [*self.tags, *self.heads, *self.partitions, *last]
