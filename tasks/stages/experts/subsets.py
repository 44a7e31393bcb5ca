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

    def load(self, workspace: Workspace) -> list[StudySample]:
        clusters = self.head.load(workspace)
        return [row for row in self.samples.load(workspace) if clusters[row.sample_id] == self.cluster]
