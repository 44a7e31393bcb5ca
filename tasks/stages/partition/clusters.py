"""Reduce the vectors and cluster them. The reduction is its own step, so that another K reuses it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
from safetensors.numpy import save_file

from router_core.extensions import Extension
from router_core.partition.clusterers import find_clusterer
from router_core.partition.clusters import cluster_points
from router_core.partition.config import PartitionConfig, ReducerConfig
from router_core.partition.reduce import reduce_vectors
from router_core.partition.tsne import tsne_2d
from router_core.settings import AddedLater
from storage.tables import read_table, read_vectors, write_table, write_vectors
from storage.workspace import Workspace
from tasks.engine.step import Columns, Step
from tasks.stages.data.samples import Samples
from tasks.stages.pooling.vectors import Vectors, VectorsBySeed

logger = logging.getLogger(__name__)

CENTROIDS = "centroids.safetensors"
_MAP_ROWS = 1000


@dataclass(frozen=True)
class Reduced(Step):
    stage = "reduced"
    version = 1
    weight = "cpu"

    vectors: Vectors
    config: ReducerConfig
    seed: int
    sweep: bool = field(default=False, compare=False)
    """Whether it only measures how much the seed or the reducer matters, and gets no experts."""

    @property
    def variant(self) -> str:
        return f" {self.config.reducer} seed {self.seed}" if self.sweep else ""

    @property
    def label(self) -> str:
        return f"reduce {self.vectors.name}{self.variant}"

    def build(self, workspace: Workspace, out: Path) -> None:
        ids, train = _ids_and_train(self.vectors.samples, workspace)
        vectors = read_vectors(self.vectors.artifact(workspace), ids)
        write_vectors(out, ids, reduce_vectors(vectors, train, self.config, self.seed))


@dataclass(frozen=True)
class Partition(Step):
    stage = "partition"
    version = 1

    reduced: Reduced
    k: int
    method: Annotated[Extension, AddedLater("kmeans")]

    @property
    def vectors(self) -> Vectors:
        return self.reduced.vectors

    @property
    def label(self) -> str:
        return f"partition {self.vectors.name} k{self.k}{self.reduced.variant}"

    @property
    def columns(self) -> Columns:
        return {
            "partition_id": f"{self.vectors.name} k{self.k} {self.key[:6]}".replace(" ", "-"),
            "representation": self.vectors.representation,
            "layer": self.vectors.layer,
            "k": self.k,
            "seed": self.reduced.seed,
            "reducer": self.reduced.config.reducer,
            "sweep": self.reduced.sweep,
        }

    def build(self, workspace: Workspace, out: Path) -> None:
        ids, train = _ids_and_train(self.vectors.samples, workspace)
        points = read_vectors(self.reduced.artifact(workspace), ids)
        centroids, clusters = cluster_points(points, train, self.k, self.reduced.seed, self.method)
        save_file({"centroids": centroids}, out / CENTROIDS)
        rows = ({"sample_id": name, "cluster": cluster} for name, cluster in zip(ids, clusters, strict=True))
        write_table(out, "assignments", rows)

    def load(self, workspace: Workspace) -> dict[str, int]:
        """Each sample's cluster."""
        return {
            row["sample_id"]: row["cluster"] for row in read_table(self.artifact(workspace), "assignments")
        }


@dataclass(frozen=True)
class Points(Step):
    """The clustered space in two dimensions, for the report's map."""

    stage = "points"
    version = 1

    reduced: Reduced

    @property
    def label(self) -> str:
        return f"map {self.reduced.vectors.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        rows = self.reduced.vectors.samples.load(workspace)
        ids = [row.sample_id for row in rows[:_MAP_ROWS]]  # they are in a seeded order
        plane = tsne_2d(read_vectors(self.reduced.artifact(workspace), ids), self.reduced.seed).tolist()
        write_table(
            out, "points", ({"sample_id": i, "x": x, "y": y} for i, (x, y) in zip(ids, plane, strict=True))
        )


def reduce_dimensions(
    vectors: VectorsBySeed, layers: Sequence[int], config: PartitionConfig
) -> list[Reduced]:
    """For the vectors at these layers. All but the first seed and the first reducer are a sweep."""
    return [
        Reduced(step, reduction, seed, sweep=number > 0)
        for number, (seed, reduction) in enumerate(product(vectors, config.reductions()))
        for step in vectors[seed]
        if step.layer is None or step.layer in layers
    ]


def cluster(reduced: Sequence[Reduced], ks: Sequence[int], config: PartitionConfig) -> list[Partition]:
    method = find_clusterer(config.method)
    return [Partition(space, k, method) for space, k in product(reduced, ks)]


def warn_of_catch_all(partition: Partition, workspace: Workspace) -> None:
    clusters = partition.load(workspace)
    sizes = np.bincount([clusters[name] for name in partition.vectors.samples.ids(workspace, "train")])
    if (share := sizes.max() / sizes.sum()) > max(2 / partition.k, 0.3):
        logger.warning(
            "In %s, cluster c%d has %.0f%% of the training rows. Unless one topic really is that large, it "
            "is a catch-all for several. A higher partition.k may split it.",
            partition.label,
            sizes.argmax(),
            100 * share,
        )


def _ids_and_train(samples: Samples, workspace: Workspace) -> tuple[list[str], np.ndarray]:
    rows = samples.load(workspace)
    return [row.sample_id for row in rows], np.array([row.split == "train" for row in rows])
