"""A partition to the routing head that serves it."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from router_core.partition.head import RoutingHead
from router_core.serving.bundle import HEAD
from storage.tables import read_table, read_vectors, write_table
from storage.workspace import Workspace
from tasks.partition import Partition
from tasks.samples import Samples
from tasks.step import Step
from tasks.vectors import PooledVectors, Vectors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Head(Step):
    stage = "head"
    version = 1

    partition: Partition
    vectors: Vectors
    general: Vectors
    false_alarms: float

    @classmethod
    def of(cls, partition: Partition, false_alarms: float) -> "Head":
        vectors = partition.vectors
        general = PooledVectors(vectors.states, "average") if isinstance(vectors, PooledVectors) else vectors
        return cls(partition, vectors, general, false_alarms)

    @property
    def samples(self) -> Samples:
        return self.vectors.samples

    @property
    def label(self) -> str:
        return f"head {self.vectors.name} k{self.partition.k}"

    def build(self, workspace: Workspace, out: Path) -> None:
        rows, clusters = self.samples.load(workspace), self.partition.load(workspace)
        ids = [row.sample_id for row in rows]
        vectors, general = (
            torch.from_numpy(read_vectors(v.artifact(workspace), ids)) for v in (self.vectors, self.general)
        )
        train, validation = (
            torch.tensor([row.split == split for row in rows]) for split in ("train", "validation")
        )
        own = torch.tensor([clusters[sample_id] for sample_id in ids])

        head = RoutingHead.fit(
            vectors[train], own[train], general[train], general[validation], self.false_alarms
        )
        if self.false_alarms and math.isinf(head.threshold):
            logger.info(
                "%s: %d validation rows are too few to calibrate a fallback, so it is off",
                self.label,
                validation.sum(),
            )
        save_file(head.tensors(), out / HEAD)

        choices = [head(*batch) for batch in zip(vectors.split(256), general.split(256), strict=True)]
        columns = {
            name: torch.cat([getattr(c, name) for c in choices]).tolist()
            for name in ("cluster", "confidence", "distance", "far")
        }
        names = ("sample_id", "cluster", "confidence", "distance", "fallback")
        write_table(
            out,
            "routes",
            (dict(zip(names, row, strict=True)) for row in zip(ids, *columns.values(), strict=True)),
        )

    def load(self, workspace: Workspace) -> dict[str, int | None]:
        """Each sample's cluster as served; None for the fallback."""
        routes = read_table(self.artifact(workspace), "routes")
        return {row["sample_id"]: None if row["fallback"] else row["cluster"] for row in routes}
