"""How many GPUs a model takes. One that is too large for a GPU is split over several, block by block."""

import math
from typing import Any

import torch

from router_core.backbone.config import BackboneConfig
from router_core.backbone.quantization import weight_bytes
from router_core.backbone.resolve import choose_device
from router_core.errors import InputError

_ROOMY = 0.7  # the share of a GPU that weights may take, so that there is room to work
FULL = 0.95  # beyond this share, a model does not even load


def gpu_memory() -> list[int]:
    """The bytes of each CUDA device that this process sees."""
    return [torch.cuda.get_device_properties(n).total_memory for n in range(torch.cuda.device_count())]


def gpus_needed(weights: float, memory: float) -> int:
    """From the bytes of the weights, and those of one GPU."""
    return max(1, math.ceil(weights / (_ROOMY * memory)))


def gpus_taken(config: BackboneConfig, part: float = 1.0) -> int:
    """Of this process's, by that `part` of the model. 1 if it runs on one device of any kind."""
    device = choose_device(config.device)
    if device.type != "cuda" or device.index is not None or torch.cuda.device_count() == 1:
        return 1
    memory = gpu_memory()
    return min(gpus_needed(part * weight_bytes(config), min(memory)), len(memory))


def placement(config: BackboneConfig, part: float = 1.0) -> dict[str, Any]:
    """For `from_pretrained`. accelerate then moves the states from each GPU to the next."""
    if (count := gpus_taken(config, part)) == 1:
        return {"device_map": choose_device(config.device)}
    memory = gpu_memory()[:count]
    check_fit(config.model, part * weight_bytes(config), memory)  # or the rest would go to the disk
    return {"device_map": "balanced", "max_memory": dict(enumerate(memory))}


def check_fit(model: str, weights: float, memory: list[int]) -> None:
    if weights > FULL * sum(memory):
        raise InputError(
            f"{model} has {weights / 1e9:.0f} GB of weights, and {len(memory)} GPU{'s' * (len(memory) > 1)} "
            f"with {sum(memory) / 1e9:.0f} GB cannot hold them. It needs {gpus_needed(weights, min(memory))} "
            "such GPUs. Use more of them, or a smaller or quantised model."
        )
