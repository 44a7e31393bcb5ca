"""Find out which of a bundle's experts have the trunk's lower blocks."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from router_core.bundle.manifest import Trunk
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, block_of


def with_sharers(trunk: Trunk, adapters: Mapping[str, Path], layer: int | None) -> Trunk:
    """The weights themselves are compared, so an adapter counts however it came into the bundle."""
    if layer is None:
        return trunk
    wanted = _up_to(layer, adapters[trunk.expert])

    def shares(folder: Path) -> bool:
        own = _up_to(layer, folder)
        return own.keys() == wanted.keys() and all(torch.equal(own[name], wanted[name]) for name in own)

    return trunk.model_copy(update={"shared_by": [name for name in adapters if shares(adapters[name])]})


def _up_to(layer: int, folder: Path) -> dict[str, Tensor]:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    scale = config["lora_alpha"] / config["r"]
    return {
        name: weight * scale if ".lora_B." in name else weight
        for name, weight in load_file(folder / ADAPTER_WEIGHTS).items()
        if block_of(name) <= layer
    }
