"""Compute the target vectors that a distilled Funnel learns, from the encoder or from the backbone."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from router_core.data.sample import SPLITS, StudySample
from router_core.pooling.config import FunnelConfig
from router_core.pooling.encoder import encode, load_encoder
from router_core.pooling.targets import NEIGHBORS, content_targets, labels_of, mean_states, shared_parts
from router_core.settings import AddedLater
from storage.tables import read_vectors, write_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.states import States


@dataclass(frozen=True)
class Targets(Step):
    """Test rows get no target, because only a scorer may read their answers."""

    stage = "targets"
    version = 1

    neighbor_rows: Annotated[int | None, AddedLater(None)] = field(default=None, kw_only=True)
    """None if the training split is within the limit."""
    remove_language: Annotated[bool, AddedLater(True)] = field(default=True, kw_only=True)

    @property
    @abstractmethod
    def samples(self) -> Samples: ...

    @abstractmethod
    def sides(self, workspace: Workspace, rows: list[StudySample]) -> list[np.ndarray]:
        """The vectors of these rows' questions, and of their answers."""

    def rows(self, workspace: Workspace) -> list[StudySample]:
        return [row for row in self.samples.load(workspace) if row.split != "test"]

    def build(self, workspace: Workspace, out: Path) -> None:
        rows = self.rows(workspace)
        labels = labels_of(rows, self.remove_language)
        targets = content_targets(self.sides(workspace, rows), *labels, NEIGHBORS, self.neighbor_rows)
        write_vectors(out, [row.sample_id for row in rows], targets)

    def load(self, workspace: Workspace) -> dict[str, torch.Tensor]:
        ids = [row.sample_id for row in self.rows(workspace)]
        return dict(zip(ids, torch.from_numpy(read_vectors(self.artifact(workspace), ids)), strict=True))


@dataclass(frozen=True)
class EncoderTargets(Targets):
    label = "targets encoder"
    weight = "gpu"

    questions: EncodedVectors

    @property
    def samples(self) -> Samples:
        return self.questions.samples

    def sides(self, workspace: Workspace, rows: list[StudySample]) -> list[np.ndarray]:
        encoder = self.questions.encoder
        return [
            read_vectors(self.questions.artifact(workspace), [row.sample_id for row in rows]),
            encode(load_encoder(encoder), [row.answer for row in rows], encoder.batch_size),
        ]


@dataclass(frozen=True)
class BackboneTargets(Targets):
    weight = "cpu"

    states: States

    @property
    def samples(self) -> Samples:
        return self.states.samples

    @property
    def label(self) -> str:
        return f"targets L{self.states.layer}"

    def sides(self, workspace: Workspace, rows: list[StudySample]) -> list[np.ndarray]:
        shards = self.states.load(workspace)
        pairs = (pair for split in SPLITS[:2] for pair in shards.pairs(split))
        means = mean_states(pairs, [row.sample_id for row in rows])
        return shared_parts(means, *labels_of(rows, self.remove_language))


def training_targets(
    states: Sequence[States], encoded: EncodedVectors, config: FunnelConfig, train_rows: int
) -> dict[int, Targets]:
    """The targets for each layer. The encoder's are the same for all layers."""
    limit = config.neighbor_rows if train_rows > config.neighbor_rows else None
    remove = config.removes_language(encoded.encoder.model)
    if config.recipe == "encoder_free":
        return {s.layer: BackboneTargets(s, neighbor_rows=limit, remove_language=remove) for s in states}
    targets = EncoderTargets(encoded, neighbor_rows=limit, remove_language=remove)
    return dict.fromkeys((step.layer for step in states), targets)
