"""The samples that one expert learns from and answers."""

from dataclasses import dataclass

from router_core.data.sample import StudySample
from storage.workspace import Workspace
from tasks.partition import Partition
from tasks.samples import Samples


@dataclass(frozen=True)
class Domain:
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
