"""The encoder baseline, trained on the same targets as the Funnel."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import ClassVar

import torch
from safetensors.torch import save_file

from router_core.bundle.manifest import PROJECTION
from router_core.pooling.projection import Projection
from storage.tables import read_vectors, write_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.targets import Targets


@dataclass(frozen=True)
class ProjectedVectors(Step):
    stage = "vectors"
    version = 1
    representation: ClassVar[str] = "encoder"
    name = "encoder"
    label = "vectors encoder distilled"
    layer = trained = None

    encoded: EncodedVectors
    targets: Targets

    @property
    def samples(self) -> Samples:
        return self.encoded.samples

    def build(self, workspace: Workspace, out: Path) -> None:
        ids, train = (
            [row.sample_id for row in self.samples.load(workspace)],
            self.samples.ids(workspace, "train"),
        )
        vectors, fitted, targets = (
            torch.from_numpy(read_vectors(step.artifact(workspace), names))
            for step, names in ((self.encoded, ids), (self.encoded, train), (self.targets, train))
        )
        projection = Projection.fit(fitted, targets)
        save_file(vars(projection), out / PROJECTION)
        write_vectors(out, ids, projection(vectors).numpy())


def distil_encoder(encoded: EncodedVectors, targets: Mapping[int, Targets]) -> ProjectedVectors:
    """If the targets differ by layer, it learns those of the middle one."""
    return ProjectedVectors(encoded, targets[median_low(targets)])
