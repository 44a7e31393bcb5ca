"""Continue an adapter while its rate decays: the trunk on some or all of its rows, or a bundle's expert."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from router_core.backbone.config import BackboneConfig
from router_core.data.sample import StudySample
from router_core.experts.batches import share_steps
from router_core.experts.config import LoraSettings
from router_core.experts.training import AdapterSpec, Branching
from router_core.settings import AddedLater
from storage.adapters import drop_lower_blocks
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.stages.adapter_step import AdapterStep, train_and_validation
from tasks.stages.data.samples import Samples
from tasks.stages.experts.given_bundle import BundleSubset
from tasks.stages.experts.subsets import Subset
from tasks.stages.trunk import Trunk, TrunkStep

_MIN_RETRAINING_STEPS = 8


@dataclass(frozen=True)
class Branch(AdapterStep):
    """Its artifact has only the upper blocks. `storage.adapters` joins them with the trunk's lower ones."""

    trunk: TrunkStep
    subset: Subset | BundleSubset
    backbone: BackboneConfig
    settings: LoraSettings
    first_block: int
    shared_steps: int
    """The steps of all of the partition's branches. They are shared out by cluster size."""
    seed: int
    name: str = field(compare=False)
    replay_share: Annotated[float, RenamedFrom("other_share")] = 0
    keeps_best: Annotated[bool, AddedLater(True)] = False
    """Only for the one adapter. A cluster has too few validation rows to choose a checkpoint.

    Its lucky choice would also flatter the experts, on the very rows that decide what ships.
    """

    @property
    def rank(self) -> int:
        return self.trunk.rank

    @property
    def samples(self) -> Samples:
        return self.subset.samples

    @property
    def divisible(self) -> float:
        return self.subset.share

    @property
    def steps(self) -> int:
        """For estimates: its steps if all clusters have the same size."""
        partition, cluster = self.subset.partition, self.subset.cluster or 0
        return share_steps(self.shared_steps, [1] * (partition.k if partition else 1))[cluster]

    @property
    def after_steps(self) -> int | None:
        """The trunk's steps, if this goes on with all its rows. It is then the one adapter."""
        return self.trunk.steps if isinstance(self.trunk, Trunk) and not self.subset.partition else None

    def build(self, workspace: Workspace, out: Path) -> None:
        train, validation = train_and_validation(self.subset.load(workspace))
        with self.trunk.artifact(workspace).on_disk() as trunk:
            new, branching = self.rows_and_branching(train, trunk)
            spec = AdapterSpec(
                new,
                validation,
                settings=self.settings,
                first_block=self.first_block,
                steps=self._exact_steps(workspace),
                seed=self.seed,
                branching=branching,
                keep_best=self.keeps_best,
            )
            self.train(spec, workspace, out)
        drop_lower_blocks(out, self.trunk.artifact(workspace), self.first_block)

    def rows_and_branching(
        self, train: list[StudySample], trunk: Path
    ) -> tuple[list[StudySample], Branching]:
        return train, Branching(trunk, after_steps=self.after_steps)

    def _exact_steps(self, workspace: Workspace) -> int:
        if (partition := self.subset.partition) is None:
            return self.shared_steps
        clusters = partition.load(workspace)
        sizes = Counter(clusters[name] for name in self.samples.ids(workspace, "train"))
        return share_steps(self.shared_steps, [sizes[c] for c in range(partition.k)])[
            self.subset.cluster or 0
        ]


@dataclass(frozen=True)
class RetrainedBranch(Branch):
    """One of a bundle's experts, trained on its changed rows and a replay of its others.

    Its `trunk` is the adapter that it starts from.
    """

    views: Mapping[str, int] = field(default_factory=dict)
    """For each sample that it has not learned: how often that occurs in one pass."""

    def rows_and_branching(
        self, train: list[StudySample], trunk: Path
    ) -> tuple[list[StudySample], Branching]:
        if not self.views:
            return train, Branching(trunk)
        new, old = (
            [row for row in train if (row.sample_id in self.views) == wanted] for wanted in (True, False)
        )
        repeated = [row for row in new for _ in range(self.views[row.sample_id] - 1)]
        return new, Branching(trunk, old, self.replay_share, repeated=repeated)


def steps_and_replay(
    new: int, old: int, passes: float, batch_size: int, merged: bool = False
) -> tuple[int, float]:
    """From the numbers of new and old examples: the steps, and the share of old examples in them.

    All old examples are replayed after a merge, or if rows were only removed.
    """
    taught = passes * new
    wanted = old if merged or not new else min(taught, old)
    replayed = max(wanted, _MIN_RETRAINING_STEPS * batch_size - taught) if old else 0
    return max(1, math.ceil((taught + replayed) / batch_size)), replayed / (taught + replayed)
