"""Train one LoRA adapter, or import one that was trained elsewhere."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Self

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.errors import InputError
from router_core.experts.batches import balance_sources
from router_core.experts.config import LoraSettings
from router_core.experts.imported import ImportedLora
from router_core.experts.training import train_adapter
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.engine.sinks import KeyedBySinks
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.experts.subsets import Subset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter(KeyedBySinks, Step):
    stage = "adapter"
    version = 1
    weight = "gpu"
    resumable = True
    ignores = frozenset({"span"})

    subset: Annotated[Subset, RenamedFrom("domain")]
    backbone: BackboneConfig
    settings: LoraSettings
    first_block: int
    steps: int
    seed: int
    name: str = field(compare=False)
    even_sources: bool = False

    @property
    def label(self) -> str:
        return f"lora {self.name}"

    @property
    def rank(self) -> int:
        return self.settings.rank

    @property
    def samples(self) -> Samples:
        return self.subset.samples

    def build(self, workspace: Workspace, out: Path) -> None:
        rows = self.subset.load(workspace)
        train, validation = ([row for row in rows if row.split == split] for split in ("train", "validation"))
        losses = train_adapter(
            shared_backbone(self.backbone),
            balance_sources(train) if self.even_sources else train,
            validation,
            self.settings,
            first_block=self.first_block,
            steps=self.steps,
            seed=self.seed,
            folder=out,
            label=self.label,
            store=self.checkpoint(workspace),
        )
        sizes = {"train_rows": len(train), "validation_rows": len(validation)}
        write_table(
            out,
            "adapters",
            [{"first_block": self.first_block, "steps": self.steps, **sizes, **asdict(losses)}],
        )


@dataclass(frozen=True)
class ImportedAdapter(Step):
    """A copy of an adapter that was trained elsewhere."""

    stage = "given"
    version = 1

    digest: str
    place: str = field(compare=False)
    backbone: BackboneConfig = field(compare=False)
    name: str = field(compare=False)
    rank: int = field(compare=False)
    first_block: int = field(compare=False)

    @classmethod
    def of(cls, place: str, name: str, backbone: BackboneConfig) -> Self:
        lora = ImportedLora.read(place, read_architecture(backbone))
        if lora.base_model and Path(lora.base_model).name != Path(backbone.model).name:
            logger.warning("The adapter %s names %s as its base model.", name, lora.base_model)
        return cls(lora.digest, place, backbone, name, lora.rank, lora.layers[0])

    @property
    def label(self) -> str:
        return f"copy {self.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        lora = ImportedLora.read(self.place, read_architecture(self.backbone))
        if lora.digest != self.digest:
            raise InputError(f"The adapter {self.place!r} changed during the run. Run it again.")
        lora.save(out, self.backbone.model)
