"""AdamW for an adapter. A trunk saves the optimiser's state, so that its branches go on where it stopped."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from router_core.backbone.model import Backbone
from router_core.experts.config import LoraSettings

OPTIMIZER = "optimizer.safetensors"


def new_optimizer(backbone: Backbone, settings: LoraSettings, momentum: float = 0.9) -> torch.optim.Optimizer:
    parameters = list(_trainable(backbone).values())
    return torch.optim.AdamW(
        parameters, settings.learning_rate, (momentum, 0.999), weight_decay=0, fused=True
    )


def save_optimizer(backbone: Backbone, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    state = {
        f"{name}/{part}": value
        for name, parameter in _trainable(backbone).items()
        for part, value in optimizer.state[parameter].items()
    }
    save_file(state, folder / OPTIMIZER)


def branch_optimizer(backbone: Backbone, settings: LoraSettings, trunk: Path) -> torch.optim.Optimizer:
    """With the trunk's estimate of each gradient's size, if it has one. A bundle's trunk has none.

    It has no momentum. Momentum spreads a batch's update over the next ten steps or so, and a branch may end
    before that, with most of its rows unlearned.
    """
    optimizer = new_optimizer(backbone, settings, momentum=0.0)
    if (trunk / OPTIMIZER).exists():
        saved = load_file(trunk / OPTIMIZER)
        state = {
            number: {part: saved[f"{name}/{part}"] for part in ("step", "exp_avg", "exp_avg_sq")}
            for number, name in enumerate(_trainable(backbone))
        }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizer


def _trainable(backbone: Backbone) -> dict[str, Tensor]:
    return {name: value for name, value in backbone.model.named_parameters() if value.requires_grad}
