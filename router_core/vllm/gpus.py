"""Share out this machine's GPUs: as many as a vLLM's model needs, and room for a router beside it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import torch

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.gpus import FULL, check_fit, gpu_memory, gpus_needed
from router_core.backbone.quantization import weight_bytes
from router_core.bundle.folder import Bundle
from router_core.errors import InputError
from router_core.vllm.config import VllmConfig

_WORKING_BYTES = 2 * 2**30  # for a process's activations and its CUDA context
_VLLM_SHARE = 0.9
_PARALLEL = re.compile(r"(?:^| )(?:-[tpd]p|--(?:tensor|pipeline|data).parallel.size)[= ](\d+)")
_OWN_PLAN = re.compile(r"(?:^| )(-q\b|--quantization|--cpu.offload)")
_ENCODER_BYTES = 2**30


def on_enough_gpus(config: VllmConfig, model: BackboneConfig) -> VllmConfig:
    """With tensor parallelism, if the model needs it and the user has made no other plan for its size.

    Raises `InputError` if this machine's GPUs cannot run the model.
    """
    if not (memory := gpu_memory()):
        return config
    try:
        weights, method = _served_bytes(model), read_architecture(model).quantized_with
    except InputError:  # only vLLM knows this model
        return config
    if method == "bitsandbytes":
        raise InputError(f"vLLM cannot load the bitsandbytes weights of {model.model}. Use the original.")
    given = " ".join(config.arguments)
    if _PARALLEL.search(given) or _OWN_PLAN.search(given):
        return config
    # The number must divide that of the attention heads, which is nearly always a multiple of 8.
    count = min(1 << (gpus_needed(weights, min(memory)) - 1).bit_length(), 1 << len(memory).bit_length() - 1)
    check_fit(model.model, weights, memory[:count])
    return config if count == 1 else _with(config, f"--tensor-parallel-size={count}")


def router_gpu(
    bundle: Bundle, model: BackboneConfig, cache_mb: float, own: VllmConfig | None
) -> torch.device | None:
    """The last GPU with room for the router, beside our `own` vLLM or what runs there already."""
    layer, weights = bundle.manifest.routing.layer, _served_bytes(model)
    share = 0 if layer is None else (layer + 1) / read_architecture(model).depth
    needed = (share * weight_bytes(model) or _ENCODER_BYTES) + cache_mb * 2**20 + _WORKING_BYTES
    taken = _gpus_of(own.arguments) if own else 0
    for number in reversed(range(torch.cuda.device_count())):
        with suppress(RuntimeError):  # it has no room even to ask
            for_vllm = weights / taken + _WORKING_BYTES if number < taken else 0
            if needed + for_vllm <= FULL * torch.cuda.mem_get_info(number)[0]:
                return torch.device("cuda", number)
    return None


def leaving_room(config: VllmConfig, router: torch.device, cache_mb: float) -> VllmConfig:
    """Unless the user has set vLLM's share of a GPU, make it fit beside what this process has loaded."""
    shared = router.type == "cuda" and (router.index or 0) < _gpus_of(config.arguments)
    if not shared or re.search("gpu.memory.utilization", " ".join(config.arguments)):
        return config
    share = memory_share(*torch.cuda.mem_get_info(router), cache_mb)
    return _with(config, f"--gpu-memory-utilization={share:.3f}")


def memory_share(free: int, total: int, cache_mb: float) -> float:
    """The share of a GPU that vLLM may take, if the router's cache is to fit as well."""
    left = free - cache_mb * 2**20 - _WORKING_BYTES
    if left <= 0:
        raise InputError("The router leaves no GPU memory for vLLM. Lower --cache-mb, or use --device cpu.")
    return min(_VLLM_SHARE, left / total)


def _served_bytes(model: BackboneConfig) -> int:
    """vLLM runs the checkpoint as it is, in 16 bits."""
    return weight_bytes(model.model_copy(update={"dtype": "bfloat16", "quantization": "none"}))


def _gpus_of(arguments: Sequence[str]) -> int:
    return math.prod(map(int, _PARALLEL.findall(" ".join(arguments))))


def _with(config: VllmConfig, argument: str) -> VllmConfig:
    return config.model_copy(update={"arguments": [*config.arguments, argument]})
