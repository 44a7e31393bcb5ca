"""Settings that a run chooses for itself, on the validation split."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from router_core.partition.clusters import cluster_points
from router_core.partition.selection import Candidate, choose_k, choose_layer, neighbor_agreement, separation
from storage.tables import read_table, read_vectors, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.partition.clusters import Reduced
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.vectors import Vectors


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

        return choose_layer({layer: agreement(vectors) for layer, vectors in self.layers.items()})


@dataclass(frozen=True)
class KChoice(Choice):
    setting = "k"
    weight = "cpu"

    lead: Reduced
    """Its clusters are scored."""
    routed: dict[str, Reduced]
    """Their clusters get experts, and so must not be too small."""
    ks: list[int]
    min_rows: int

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        train, held_out = (self.lead.vectors.samples.ids(workspace, s) for s in ("train", "validation"))
        fitted = np.arange(len(train) + len(held_out)) < len(train)
        spaces = {reduced.key: reduced for reduced in (self.lead, *self.routed.values())}
        points = {key: read_vectors(r.artifact(workspace), train + held_out) for key, r in spaces.items()}
        vectors = read_vectors(self.lead.vectors.artifact(workspace), held_out)
        distinct = min(len(np.unique(own[fitted], axis=0)) for own in points.values())

        ks, scores, smallest = [k for k in self.ks if k <= distinct], [], []
        for k in ks:
            found = {key: cluster_points(points[key], fitted, k, r.seed)[1] for key, r in spaces.items()}
            scores.append(separation(vectors, found[self.lead.key][~fitted]))
            smallest.append(min(int(np.bincount(own[fitted], minlength=k).min()) for own in found.values()))
        return choose_k(ks, scores, smallest, self.min_rows)
