"""Choose the layer and K on the validation split, when the config says `auto`.

One layer and one K serve all representations, so that they stay comparable.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, ClassVar

import numpy as np

from router_core.extensions import Extension
from router_core.partition import selection
from router_core.partition.clusterers import find_clusterer
from router_core.partition.clusters import cluster_points
from router_core.partition.config import PartitionConfig
from router_core.partition.selection import Candidate, neighbor_agreement, separation
from router_core.settings import AddedLater
from storage.tables import read_table, read_vectors, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.partition.clusters import Reduced
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.vectors import Vectors, VectorsBySeed


@dataclass(frozen=True)
class Choice(Step):
    stage = "choice"
    version = 1
    setting: ClassVar[str]

    @property
    def label(self) -> str:
        return f"choose {self.setting}"

    @abstractmethod
    def candidates(self, workspace: Workspace) -> list[Candidate]: ...

    def build(self, workspace: Workspace, out: Path) -> None:
        rows = (
            vars(c) | {"setting": self.setting, "value": str(c.value)} for c in self.candidates(workspace)
        )
        write_table(out, "choices", rows)

    def load(self, workspace: Workspace) -> dict[str, Any]:
        """The chosen candidate's row."""
        return next(row for row in read_table(self.artifact(workspace), "choices") if row["chosen"])


@dataclass(frozen=True)
class LayerChoice(Choice):
    setting = "layer"

    layers: dict[int, Vectors]
    targets: Targets

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        splits = [self.targets.samples.ids(workspace, split) for split in ("train", "validation")]

        def agreement(vectors: Vectors) -> np.ndarray:
            steps = vectors, self.targets
            return neighbor_agreement(
                *(read_vectors(s.artifact(workspace), i) for i in splits for s in steps)
            )

        return selection.choose_layer({layer: agreement(vectors) for layer, vectors in self.layers.items()})


@dataclass(frozen=True)
class KChoice(Choice):
    setting = "k"
    weight = "cpu"

    lead: Reduced
    """The vectors whose clusters are scored."""
    routed: dict[str, Reduced]
    """The vectors whose clusters get experts. None of those clusters may be too small."""
    ks: list[int]
    min_rows: int
    method: Annotated[Extension, AddedLater("kmeans")]

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        train, held_out = (self.lead.vectors.samples.ids(workspace, s) for s in ("train", "validation"))
        fitted = np.arange(len(train) + len(held_out)) < len(train)
        spaces = {reduced.key: reduced for reduced in (self.lead, *self.routed.values())}
        points = {key: read_vectors(r.artifact(workspace), train + held_out) for key, r in spaces.items()}
        vectors = read_vectors(self.lead.vectors.artifact(workspace), held_out)
        distinct = min(len(np.unique(own[fitted], axis=0)) for own in points.values())

        ks, scores, smallest = [k for k in self.ks if k <= distinct], [], []
        for k in ks:
            found = {
                key: cluster_points(points[key], fitted, k, r.seed, self.method)[1]
                for key, r in spaces.items()
            }
            scores.append(separation(vectors, found[self.lead.key][~fitted]))
            smallest.append(min(int(np.bincount(own[fitted], minlength=k).min()) for own in found.values()))
        return selection.choose_k(ks, scores, smallest, self.min_rows)


# Returns the value that a choice picks, or None if it has not run yet. Then the middle candidate is assumed.
Decide = Callable[[Choice], str | None]


def choose_layer(vectors: VectorsBySeed, targets: Mapping[int, Targets], decide: Decide) -> list[int]:
    first_seed = next(iter(vectors.values()))
    lead, middle = _lead([step.representation for step in first_seed]), median_low(targets)
    layers = {
        step.layer: step for step in first_seed if step.representation == lead and step.layer is not None
    }
    return [int(decide(LayerChoice(dict(layers), targets[middle])) or middle)]


def choose_k(
    reduced: Sequence[Reduced], routed: Sequence[str], ks: list[int], config: PartitionConfig, decide: Decide
) -> list[int]:
    """`routed` names the representations whose clusters get experts."""
    spaces = [space for space in reduced if not space.sweep]
    with_experts = {space.vectors.name: space for space in spaces if space.vectors.representation in routed}
    deciding = _lead(routed or [space.vectors.representation for space in spaces])
    lead = next(space for space in spaces if space.vectors.representation == deciding)  # its first layer
    choice = KChoice(lead, with_experts, ks, config.min_rows, find_clusterer(config.method))
    return [int(decide(choice) or median_low(ks))]


def _lead(representations: Collection[str]) -> str:
    """The representation that decides: the Funnel, or else the first one that reads the backbone."""
    return min(representations, key=lambda name: (name != "funnel", name == "encoder"))
