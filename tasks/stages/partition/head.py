"""Fit the routing head, which sends a new prompt to one of the clusters."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from router_core.bundle.manifest import HEAD, REFERENCE
from router_core.partition.config import RoutingConfig
from router_core.partition.gates import FALLBACK, Reference
from router_core.partition.head import Decisions, RoutingHead
from router_core.settings import AddedLater
from storage.tables import read_table, read_vectors, write_table
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.partition.clusters import Partition
from tasks.stages.pooling.turns import read_leading
from tasks.stages.pooling.vectors import PooledVectors, Vectors, novelty_vectors, read_novelty

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitHead(Step):
    """Fits a `RoutingHead` and routes every sample with it. A subclass supplies the votes."""

    stage = "head"
    version = 3

    vectors: Vectors
    novelty: Annotated[Vectors, RenamedFrom("general")]
    false_alarms: float
    max_rows: Annotated[int | None, AddedLater(None)] = field(default=None, kw_only=True)
    """None if the training split is within the limit."""
    combined: Annotated[bool, AddedLater(False)] = field(default=False, kw_only=True)
    """Whether a prompt's distance includes that from the nearest training prompt."""

    @abstractmethod
    def votes(self, workspace: Workspace) -> tuple[list[str], Tensor]:
        """Training samples, and each one's vote for each expert."""

    @property
    def samples(self) -> Samples:
        return self.vectors.samples

    def build(self, workspace: Workspace, out: Path) -> None:
        rows, (voters, votes) = self.samples.load(workspace), self.votes(workspace)
        ids, splits = [row.sample_id for row in rows], [row.split for row in rows]
        voting, vectors = (
            torch.from_numpy(read_vectors(self.vectors.artifact(workspace), names)) for names in (voters, ids)
        )
        novelty = read_novelty(self.novelty, workspace, ids)
        leading = read_leading(self.vectors.artifact(workspace), ids)
        train, validation = (novelty[[s == split for s in splits]] for split in ("train", "validation"))
        held_out = leading[[split == "validation" for split in splits]] if self.combined else None
        blended = isinstance(self.vectors, PooledVectors) and self.vectors.blend_targets is not None
        head = RoutingHead.fit(
            voting, votes, train, validation, self.false_alarms, self.max_rows, held_out, blended
        )
        if self.false_alarms and math.isinf(head.threshold):
            logger.info(
                "%s: %d validation rows are too few to calibrate a fallback, so it is off",
                self.label,
                splits.count("validation"),
            )
        rows_at_once = (slice(start, start + 256) for start in range(0, len(ids), 256))
        batches = [vars(head(vectors[part], novelty[part], leading[part])) for part in rows_at_once]
        found = Decisions(**{name: torch.cat([batch[name] for batch in batches]) for name in batches[0]})
        reference = Reference.of(head.whiten(novelty), splits, found.cluster.masked_fill(found.far, FALLBACK))

        save_file(head.tensors(), out / HEAD)
        save_file(vars(reference), out / REFERENCE)
        names = ("sample_id", "cluster", "confidence", "distance", "fallback")
        routes = zip(ids, *(column.tolist() for column in vars(found).values()), strict=True)
        write_table(out, "routes", (dict(zip(names, route, strict=True)) for route in routes))

    def load(self, workspace: Workspace) -> dict[str, int | None]:
        """Each sample's cluster as served; None for the fallback."""
        routes = read_table(self.artifact(workspace), "routes")
        return {row["sample_id"]: None if row["fallback"] else row["cluster"] for row in routes}


@dataclass(frozen=True)
class FitHeadToClusters(FitHead):
    """Each training sample votes for its cluster."""

    partition: Partition

    @property
    def label(self) -> str:
        return f"head {self.vectors.name} k{self.partition.k}"

    def votes(self, workspace: Workspace) -> tuple[list[str], Tensor]:
        ids, clusters = self.samples.ids(workspace, "train"), self.partition.load(workspace)
        return ids, F.one_hot(torch.tensor([clusters[name] for name in ids]), self.partition.k).float()


def fit_heads(
    partitions: Sequence[Partition], config: RoutingConfig, train_rows: int, has_trunk: bool
) -> list[FitHeadToClusters]:
    """A head for each partition that is not part of a sweep."""
    limit = config.head_rows if train_rows > config.head_rows else None
    return [
        FitHeadToClusters(
            partition.vectors,
            novelty_vectors(partition.vectors),
            config.false_alarms,
            partition,
            max_rows=limit,
            combined=has_trunk,
        )
        for partition in partitions
        if not partition.reduced.sweep
    ]
