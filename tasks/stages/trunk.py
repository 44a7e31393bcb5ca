"""Train one LoRA on all blocks and all rows: the experts' trunk, or the one adapter that they must beat."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, ClassVar, Self

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import Expert
from router_core.errors import InputError
from router_core.experts.adapters import saved_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.files import ADAPTER_FILES, adapter_digest
from router_core.experts.training import AdapterSpec
from router_core.settings import AddedLater
from storage.adapters import adapter_folder
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.adapter_step import AdapterStep, train_and_validation
from tasks.stages.data.samples import Samples

TRUNK = "trunk"


@dataclass(frozen=True)
class FullAdapter(AdapterStep):
    first_block: ClassVar[int] = 0

    samples: Samples
    backbone: BackboneConfig
    settings: LoraSettings
    steps: int
    seed: int
    is_trunk: bool
    """A trunk keeps its last weights and its optimiser's state. Otherwise the best checkpoint is kept."""
    name: str = field(compare=False)
    later_steps: Annotated[int, AddedLater(0)] = 0
    """The steps that its branches will take. The learning rate reaches zero only after them."""

    def build(self, workspace: Workspace, out: Path) -> None:
        spec = AdapterSpec(
            *train_and_validation(self.samples.load(workspace)),
            settings=self.settings,
            first_block=0,
            steps=self.steps,
            seed=self.seed,
            is_trunk=self.is_trunk,
            later_steps=self.later_steps,
            keep_best=not self.is_trunk,
        )
        self.train(spec, workspace, out)


@dataclass(frozen=True)
class BundleTrunk(Step):
    """An exact copy of one of a bundle's adapters, for `add-expert` or `train --from` to continue."""

    stage = "given"
    version = 1

    trunk_digest: str
    folder: Path = field(compare=False)
    rank: int = field(compare=False)
    name: str = field(default=TRUNK, compare=False)

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        trunk = next((expert for expert in bundle.manifest.experts if expert.id == bundle.trunk_id), None)
        return replace(cls.of_expert(bundle, trunk), name=TRUNK) if trunk else None

    @classmethod
    def of_expert(cls, bundle: Bundle, expert: Expert) -> Self:
        folder = bundle.adapter_folders()[expert.id]
        return cls(adapter_digest(folder), folder, expert.rank, expert.id)

    @property
    def label(self) -> str:
        return f"copy {self.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        for name in ADAPTER_FILES:
            shutil.copyfile(self.folder / name, out / name)
        if adapter_digest(out) != self.trunk_digest:
            raise InputError("The bundle changed during the run. Run it again.")


TrunkStep = FullAdapter | BundleTrunk


@contextmanager
def with_adapter(backbone: Backbone, adapter: Step | None, workspace: Workspace) -> Iterator[None]:
    """Inside this context the backbone runs with the adapter that a step has made, if one is given."""
    if adapter is None:
        yield
        return
    with adapter_folder(adapter.artifact(workspace)) as folder, saved_adapter(backbone, folder):
        yield
