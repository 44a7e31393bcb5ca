"""The samples that one expert is trained on, or has to answer."""

from dataclasses import dataclass

from router_core.data.sample import StudySample
from storage.workspace import Workspace
from tasks.stages.data.samples import Samples
from tasks.stages.partition.clusters import Partition
from tasks.stages.partition.head import FitHeadToClusters


@dataclass(frozen=True)
class Subset:
    """All samples, or those of one source, or those of one cluster."""

    samples: Samples
    source: str | None = None
    partition: Partition | None = None
    cluster: int | None = None

    @property
    def share(self) -> float:
        """Of all rows, if clusters and sources are of equal size."""
        if self.partition:
            return 0.0 if self.cluster is None else 1 / self.partition.k
        return 1 / len(self.samples.sources) if self.source else 1.0

    def load(self, workspace: Workspace) -> list[StudySample]:
        rows = [row for row in self.samples.load(workspace) if self.source in (None, row.source)]
        if self.partition is None:
            return rows
        clusters = self.partition.load(workspace)
        return [row for row in rows if clusters[row.sample_id] == self.cluster]


@dataclass(frozen=True)
class RoutedSubset:
    """The samples that a routing head sends to one cluster's expert. Cluster None is the fallback."""

    head: FitHeadToClusters
    cluster: int | None

    @property
    def samples(self) -> Samples:
        return self.head.samples

    @property
    def share(self) -> float:
        return self.head.false_alarms if self.cluster is None else 1 / self.head.partition.k

    def load(self, workspace: Workspace) -> list[StudySample]:
        clusters = self.head.load(workspace)
        return [row for row in self.samples.load(workspace) if clusters[row.sample_id] == self.cluster]
