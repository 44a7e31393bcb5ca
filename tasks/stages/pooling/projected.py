"""The encoder baseline, trained on the same targets as the Funnel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Annotated, ClassVar

import torch
from safetensors.torch import save_file

from router_core.bundle.manifest import PROJECTION
from router_core.pooling.projection import Projection
from router_core.settings import AddedLater
from storage.tables import read_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.turns import TurnVectors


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
    questions: Annotated[EncodedVectors | None, AddedLater(None)] = None
    """If `encoded` mixes the turns of chats: the vectors of the questions alone, to fit on."""

    @property
    def samples(self) -> Samples:
        return self.encoded.samples

    def build(self, workspace: Workspace, out: Path) -> None:
        ids, train = (
            [row.sample_id for row in self.samples.load(workspace)],
            self.samples.ids(workspace, "train"),
        )
        questions = self.questions or self.encoded
        vectors, fitted, targets = (
            torch.from_numpy(read_vectors(step.artifact(workspace), names))
            for step, names in ((questions, ids), (questions, train), (self.targets, train))
        )
        projection = Projection.fit(fitted, targets)
        save_file(vars(projection), out / PROJECTION)
        turns = TurnVectors.read(self.encoded.artifact(workspace))
        turns.mapped(projection).write_mixed(out, ids, projection(vectors))


def distil_encoder(encoded: EncodedVectors, targets: Mapping[int, Targets]) -> ProjectedVectors:
    """If the targets differ by layer, it learns those of the middle one."""
    questions = replace(encoded, turns=1) if encoded.turns > 1 else None
    return ProjectedVectors(encoded, targets[median_low(targets)], questions)
