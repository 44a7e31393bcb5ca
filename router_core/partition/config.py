"""Settings of the partition."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from router_core.partition.clusterers import CLUSTERERS
from router_core.settings import NameOrReference, Settings, Several, SeveralOrAuto

DEFAULT_K, LARGEST_K = 8, 16
_ROWS_PER_BRANCH = 100
Reducer = Literal["umap", "none"]


class _UmapSettings(Settings):
    dimensions: int = Field(default=256, ge=2)
    """The number of dimensions that UMAP reduces to. It is lowered on small data."""
    neighbors: int = Field(default=15, ge=2)
    """The number of neighbours in UMAP's graph. It is lowered on small data."""


class ReducerConfig(_UmapSettings):
    """One reduction, which all values of K share."""

    reducer: Reducer = "umap"


class PartitionConfig(_UmapSettings):
    """The `partition` section."""

    reducer: Several[Reducer] = Field(default=["umap"], min_length=1)
    """`none` clusters the L2-normalised vectors themselves. The first gets experts; a second is a sweep."""
    method: Annotated[str, NameOrReference(CLUSTERERS)] = "kmeans"
    """The clustering method: a built-in name, or your own as module:function or FILE.py:function."""
    k: SeveralOrAuto[PositiveInt] | None = None
    """Numbers of clusters, or `auto`. Default: 8, fewer on small data, and up to 16 for `train`."""
    min_rows: PositiveInt = 25
    """The fewest training rows that a cluster needs to get its own expert."""

    def reductions(self) -> list[ReducerConfig]:
        return [
            ReducerConfig(reducer=name, dimensions=self.dimensions, neighbors=self.neighbors)
            for name in self.reducer
        ]

    def ks(self, train_rows: int, largest: int = DEFAULT_K) -> list[int]:
        """The values of K to cluster with. For `auto`, the candidates. `largest` bounds only the default."""
        if self.k == "auto":
            return list(range(1, max(1, min(LARGEST_K, train_rows // self.min_rows)) + 1))
        return self.k or [self.default_k(train_rows, largest)]

    def default_k(self, train_rows: int, largest: int = DEFAULT_K) -> int:
        return max(
            2, min(largest, max(DEFAULT_K, train_rows // _ROWS_PER_BRANCH), train_rows // self.min_rows)
        )


class RoutingConfig(Settings):
    """The `routing` section."""

    method: Literal["centroid", "head"] = "centroid"
    """A test question goes to its own cluster's expert (the paper), or where a bundle would send it."""
    fallback: Literal["trunk", "base", "multi_task", "multi_task_equal_compute"] | None = None
    """What answers a prompt that is far from the training data. Default: the trunk if any, or `base`."""
    turns: PositiveInt | None = None
    """The most turns of the user that a chat's route depends on. Default: 8; 1 with `backbone.span: all`."""
    head_rows: PositiveInt = 10_000
    """The most training rows that the routing head stores. This bounds its size and its time per prompt."""
    false_alarms: float = Field(default=0.03, ge=0, lt=1)
    """The share of ordinary prompts that may count as far. 0 switches the fallback off."""
    max_moved: float = Field(default=0.03, ge=0, le=1)
    """The share of a bundle's validation prompts that an added expert may take over."""
