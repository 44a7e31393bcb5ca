"""The base of every step that trains a LoRA adapter: a trunk, a branch, a baseline or a retrained expert."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.data.sample import StudySample
from router_core.experts.config import LoraSettings
from router_core.experts.training import AdapterSpec, Losses, train_adapter
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.sinks import KeyedBySinks
from tasks.engine.step import Step


class AdapterStep(KeyedBySinks, Step):
    """A subclass is a dataclass with at least the three fields below."""

    stage = "adapter"
    version = 1
    weight = "gpu"
    resumable = True
    ignores = frozenset({"span"})

    backbone: BackboneConfig
    settings: LoraSettings
    name: str

    @property
    def label(self) -> str:
        return f"lora {self.name}"

    @property
    def rank(self) -> int:
        return self.settings.rank

    def train(self, spec: AdapterSpec, workspace: Workspace, out: Path) -> None:
        """Write the adapter and its losses into `out`."""
        store = self.checkpoint(workspace)
        losses = train_adapter(shared_backbone(self.backbone), spec, out, label=self.label, store=store)
        rows = len(spec.train) + len(spec.branching.replayed if spec.branching else ())
        write_losses(out, losses, spec.first_block, spec.steps, rows, len(spec.validation))


def write_losses(
    out: Path, losses: Losses, first_block: int, steps: int, train_rows: int, validation_rows: int
) -> None:
    """An adapter's loss curves, and its row of the `adapters` table."""
    sizes = {"train_rows": train_rows, "validation_rows": validation_rows}
    row: dict[str, Any] = {"first_block": first_block, "steps": steps, **sizes, **asdict(losses)}
    points = [
        {"split": split, "step": step, "loss": loss}
        for split, curve in row.pop("curves").items()
        for step, loss in curve.items()
    ]
    write_table(out, "adapters", [row])
    write_table(out, "adapter_curves", points)


def train_and_validation(rows: Sequence[StudySample]) -> tuple[list[StudySample], list[StudySample]]:
    return [row for row in rows if row.split == "train"], [row for row in rows if row.split == "validation"]
