"""Go on training one of a bundle's experts, on its changed rows and a replay of its others."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from router_core.data.sample import StudySample
from storage.workspace import Workspace
from tasks.stages.experts.branches import Branch

_MIN_STEPS = 8


@dataclass(frozen=True)
class RetrainedBranch(Branch):
    """Its `trunk` is the adapter that it starts from, and its `other_share` is that of the replayed rows."""

    # A correction rarely shows on validation rows, so a check on them would drop it by chance.
    keeps_best: ClassVar[bool] = False

    new_ids: frozenset[str] = field(compare=False)
    """The samples that it has not learned. They follow from the ledger, which is in the subset's key."""

    def lessons(
        self, train: list[StudySample], workspace: Workspace
    ) -> tuple[list[StudySample], list[StudySample]]:
        new = [row for row in train if row.sample_id in self.new_ids]
        return (new, [row for row in train if row.sample_id not in self.new_ids]) if new else (train, [])


def steps_and_replay(
    new: int, old: int, passes: float, batch_size: int, merged: bool = False
) -> tuple[int, float]:
    """From the numbers of new and old examples: the steps, and the share of old examples in them.

    All old examples are replayed after a merge, or if rows were only removed.
    """
    taught = passes * new
    wanted = old if merged or not new else min(taught, old)
    replayed = max(wanted, _MIN_STEPS * batch_size - taught) if old else 0
    return max(1, math.ceil((taught + replayed) / batch_size)), replayed / (taught + replayed)
