"""Settings of the partition."""

from typing import Literal

from pydantic import Field, PositiveInt

from router_core.settings import Settings, Several

DEFAULT_K = 8


class ReducerConfig(Settings):
    """The part of `partition` that all values of K share."""

    reducer: Literal["umap", "none"] = "umap"
    """`none` clusters the L2-normalised vectors themselves."""
    dimensions: int = Field(default=256, ge=2)
    """Of UMAP's output; lowered on small data."""
    neighbors: int = Field(default=15, ge=2)
    """Of UMAP's graph; lowered on small data."""


class PartitionConfig(ReducerConfig):
    """The `partition` section."""

    k: Several[PositiveInt] | None = Field(default=None, min_length=1)
    """Numbers of clusters. Default: 8, lowered until a cluster has about 25 training rows."""

    def reduction(self) -> ReducerConfig:
        return ReducerConfig(**self.model_dump(exclude={"k"}))


def default_k(train_rows: int) -> int:
    return max(2, min(DEFAULT_K, train_rows // 25))


class RoutingConfig(Settings):
    """The `routing` section."""

    method: Literal["centroid", "head"] = "centroid"
    """How test questions reach an expert: as in the paper, or as a bundle serves them, fallback included."""
    fallback: Literal["base", "multi_task", "multi_task_equal_compute"] = "base"
    """What answers a prompt that is far from the training data."""
    false_alarms: float = Field(default=0.03, ge=0, lt=1)
    """The share of ordinary prompts that may count as far. 0 switches the fallback off."""
