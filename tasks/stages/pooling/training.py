"""Train the poolers that have weights: the Funnel, and any other that has a `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file

from router_core.backbone.resolve import choose_device
from router_core.errors import InputError
from router_core.extensions import Extension
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel_training import train_funnel
from router_core.pooling.poolers import has_weights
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
    """None for the paper's recipe."""

    @property
    def label(self) -> str:
        return _label("funnel", self.states, self.seed)

    def build(self, workspace: Workspace, out: Path) -> None:
        device = choose_device(self.states.backbone.device)
        targets = self.targets.load(workspace) if self.targets else None
        student, curves = train_funnel(
            self.states.load(workspace), targets, self.config, self.seed, device, self.checkpoint(workspace)
        )
        save_file(student.cpu().state_dict(), out / WEIGHTS)
        write_table(out, "funnel_curves", map(asdict, curves))


@dataclass(frozen=True)
class FittedPooler(Step):
    stage = "pooler"
    version = 1
    weight = "gpu"

    states: States
    pooler: Extension
    seed: int
    targets: Targets

    @property
    def label(self) -> str:
        return _label(self.pooler.name, self.states, self.seed)

    def build(self, workspace: Workspace, out: Path) -> None:
        targets, pairs = self.targets.load(workspace), self.states.load(workspace).pairs("train")
        examples = ((pair.question.states.float(), targets[pair.sample_id]) for pair in pairs)
        torch.manual_seed(self.seed)
        with self.pooler.reporting_errors():
            weights = self.pooler.load().fit(examples, self.seed)
        if not (isinstance(weights, Mapping) and all(map(torch.is_tensor, weights.values()))):
            raise InputError(f"`fit` of the pooler {self.pooler.name} must return a dict of tensors.")
        save_file({name: w.detach().cpu().contiguous().clone() for name, w in weights.items()}, out / WEIGHTS)


TrainedPooler = TrainedFunnel | FittedPooler
# By the pooler's name, the layer and the study's seed.
TrainedPoolers = dict[tuple[str, int, int], TrainedPooler]


def train_poolers(
    states: Sequence[States],
    targets: Mapping[int, Targets],
    poolers: Sequence[Extension],
    config: FunnelConfig,
    seeds: Sequence[int],
) -> TrainedPoolers:
    def train(pooler: Extension, states: States, seed: int) -> TrainedPooler:
        if pooler.name != "funnel":
            return FittedPooler(states, pooler, seed, targets[states.layer])
        own_targets = None if config.recipe == "paper" else targets[states.layer]
        return TrainedFunnel(states, config, seed if config.seed is None else config.seed, own_targets)

    return {
        (pooler.name, layer_states.layer, seed): train(pooler, layer_states, seed)
        for pooler, layer_states, seed in product(filter(has_weights, poolers), states, seeds)
    }


def _label(name: str, states: States, seed: int) -> str:
    return f"{name} L{states.layer}" + (f" seed {seed}" if seed != states.samples.seed else "")
