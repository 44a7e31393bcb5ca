"""The trunk: one LoRA on all blocks and all rows, which the experts and their rival both continue."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Self

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, shared_backbone
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import Expert
from router_core.checkpoints import saved_position, saved_seconds
from router_core.errors import InputError
from router_core.experts.adapters import saved_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.files import ADAPTER_FILES, adapter_digest
from router_core.experts.trunk import History, TrunkTraining, trunk_training
from storage.adapters import adapter_folder
from storage.artifacts import CheckpointFile
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.adapter_step import AdapterStep, train_and_validation, write_losses
from tasks.stages.data.samples import Samples

TRUNK = "trunk"


@dataclass(frozen=True)
class Trunk(AdapterStep):
    """Trunks that differ only in length share one checkpoint, which is kept. So a longer one goes on."""

    version = 2
    divisible = 1.0
    first_block: ClassVar[int] = 0

    samples: Samples
    backbone: BackboneConfig
    settings: LoraSettings
    steps: int
    seed: int
    name: str = field(default=TRUNK, compare=False)

    @property
    def shares_checkpoint_with(self) -> Self:
        return replace(self, steps=0)

    def history(self, workspace: Workspace) -> History:
        """Of the longest such trunk so far."""
        if not self.samples.artifact(workspace).exists():
            return History()
        store = self.shares_checkpoint_with.checkpoint(workspace)
        return _history(store, store.stamp())

    def training(self, workspace: Workspace, owner: Step) -> AbstractContextManager[TrunkTraining]:
        """It goes on from the checkpoint of `owner`."""
        rows, store = train_and_validation(self.samples.load(workspace)), owner.checkpoint(workspace)
        return trunk_training(shared_backbone(self.backbone), rows, self.settings, self.seed, store)

    def _owner(self, workspace: Workspace) -> Self:
        return self if self.history(workspace).steps > self.steps else self.shares_checkpoint_with

    def earlier_seconds(self, workspace: Workspace) -> float:
        return saved_seconds(self._owner(workspace).checkpoint(workspace))

    def build(self, workspace: Workspace, out: Path) -> None:
        with self.training(workspace, self._owner(workspace)) as training:
            training.run(self.label, self.steps, lambda history: history.steps >= self.steps)
            losses = training.save(out)
        train, validation = train_and_validation(self.samples.load(workspace))
        write_losses(out, losses, 0, self.steps, len(train), len(validation))


@lru_cache(maxsize=1)
def _history(store: CheckpointFile, stamp: str | None) -> History:
    """A checkpoint is large, and a run's estimate asks many times."""
    return History.of(saved_position(store))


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


TrunkStep = Trunk | BundleTrunk


@contextmanager
def with_adapter(backbone: Backbone, adapter: Step | None, workspace: Workspace) -> Iterator[None]:
    """Inside this context the backbone runs with the adapter that a step has made, if one is given."""
    if adapter is None:
        yield
        return
    with adapter_folder(adapter.artifact(workspace)) as folder, saved_adapter(backbone, folder):
        yield
