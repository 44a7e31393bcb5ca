"""Token states to a trained Funnel."""

from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from router_core.backbone.resolve import choose_device
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel import Funnel
from router_core.pooling.funnel_training import train_funnel
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import Targets

WEIGHTS = "student.safetensors"


@dataclass(frozen=True)
class TrainedFunnel(Step):
    stage = "funnel"
    version = 1
    weight = "gpu"
    resumable = True

    states: States
    config: FunnelConfig
    seed: int
    targets: Targets | None

    @property
    def label(self) -> str:
        return f"funnel L{self.states.layer}" + (
            f" seed {self.seed}" if self.seed != self.states.samples.seed else ""
        )

    def build(self, workspace: Workspace, out: Path) -> None:
        device = choose_device(self.states.backbone.device)
        targets = self.targets.load(workspace) if self.targets else None
        student, curves = train_funnel(
            self.states.load(workspace), targets, self.config, self.seed, device, self.checkpoint(workspace)
        )
        save_file(student.cpu().state_dict(), out / WEIGHTS)
        write_table(out, "funnel_curves", map(asdict, curves))

    def load(self, workspace: Workspace) -> Funnel:
        with self.artifact(workspace).on_disk() as folder:
            return Funnel.from_weights(load_file(folder / WEIGHTS))
