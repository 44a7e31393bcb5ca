"""Continue the trunk on one cluster's rows, above the routing layer only."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.data.sample import StudySample
from router_core.experts.batches import share_steps
from router_core.experts.config import LoraSettings
from router_core.experts.training import Branching, train_adapter
from storage.adapters import drop_lower_blocks
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.sinks import KeyedBySinks
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.experts.given_bundle import BundleSubset
from tasks.stages.experts.subsets import Subset
from tasks.stages.trunk import Trunk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch(KeyedBySinks, Step):
    """Its artifact has only the upper blocks. `storage.adapters` joins them with the trunk's lower ones."""

    stage = "adapter"
    version = 1
    weight = "gpu"
    resumable = True
    ignores = frozenset({"span"})
    keeps_best: ClassVar[bool] = True

    trunk: Trunk
    subset: Subset | BundleSubset
    backbone: BackboneConfig
    settings: LoraSettings
    first_block: int
    shared_steps: int
    """The steps of all of the partition's branches. They are shared out by cluster size."""
    other_share: float
    seed: int
    name: str = field(compare=False)

    @property
    def label(self) -> str:
        return f"lora {self.name}"

    @property
    def rank(self) -> int:
        return self.trunk.rank

    @property
    def samples(self) -> Samples:
        return self.subset.samples

    @property
    def steps(self) -> int:
        """For estimates: its steps if all clusters have the same size."""
        partition, cluster = self.subset.partition, self.subset.cluster or 0
        return share_steps(self.shared_steps, [1] * (partition.k if partition else 1))[cluster]

    def build(self, workspace: Workspace, out: Path) -> None:
        rows, steps = self.subset.load(workspace), self._exact_steps(workspace)
        train, validation = ([row for row in rows if row.split == split] for split in ("train", "validation"))
        own, others = self.lessons(train, workspace)
        with self.trunk.artifact(workspace).on_disk() as trunk:
            losses = train_adapter(
                shared_backbone(self.backbone),
                own,
                validation,
                self.settings,
                first_block=self.first_block,
                steps=steps,
                seed=self.seed,
                folder=out,
                label=self.label,
                store=self.checkpoint(workspace),
                branching=Branching(trunk, others, self.other_share),
                keep_best=self.keeps_best,
            )
        drop_lower_blocks(out, self.trunk.artifact(workspace), self.first_block)
        if not losses.kept_step:
            logger.info("%s does not improve on the trunk, so it keeps the trunk's weights.", self.label)
        sizes = {"steps": steps, "train_rows": len(train), "validation_rows": len(validation)}
        write_table(out, "adapters", [{"first_block": self.first_block, **sizes, **asdict(losses)}])

    def lessons(
        self, train: list[StudySample], workspace: Workspace
    ) -> tuple[list[StudySample], list[StudySample]]:
        """From its training rows: those that it learns, and those that `other_share` mixes in."""
        own = {row.sample_id for row in train}
        return train, [row for row in self.samples.of_split(workspace, "train") if row.sample_id not in own]

    def _exact_steps(self, workspace: Workspace) -> int:
        if (partition := self.subset.partition) is None:
            return self.shared_steps
        clusters = partition.load(workspace)
        sizes = Counter(clusters[name] for name in self.samples.ids(workspace, "train"))
        return share_steps(self.shared_steps, [sizes[c] for c in range(partition.k)])[
            self.subset.cluster or 0
        ]
