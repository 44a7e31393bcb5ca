"""The adapters that are not branches: trained alone, or imported from elsewhere."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.errors import InputError
from router_core.experts.batches import balance_sources
from router_core.experts.config import LoraSettings
from router_core.experts.imported import ImportedLora
from router_core.experts.training import AdapterSpec
from storage.workspace import Workspace
from tasks.engine.keys import RenamedFrom
from tasks.engine.step import Step
from tasks.stages.adapter_step import AdapterStep, train_and_validation
from tasks.stages.data.samples import Samples
from tasks.stages.experts.subsets import Subset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter(AdapterStep):
    subset: Annotated[Subset, RenamedFrom("domain")]
    backbone: BackboneConfig
    settings: LoraSettings
    first_block: int
    steps: int
    seed: int
    name: str = field(compare=False)
    even_sources: bool = False

    @property
    def samples(self) -> Samples:
        return self.subset.samples

    @property
    def divisible(self) -> float:
        return self.subset.share

    def build(self, workspace: Workspace, out: Path) -> None:
        train, validation = train_and_validation(self.subset.load(workspace))
        train = balance_sources(train) if self.even_sources else train
        spec = AdapterSpec(train, validation, self.settings, self.first_block, self.steps, self.seed)
        self.train(spec, workspace, out)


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
