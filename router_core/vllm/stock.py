"""Start an unmodified vLLM beside a router in this process."""

import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import torch

from router_core.backbone.config import ModelConfig
from router_core.errors import InputError
from router_core.inference.loaded import LoadedBundle
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import vllm_server
from router_core.vllm.upstream import UpstreamEngine, bundle_flags

_WORKING_BYTES = 2 * 2**30  # for the router's activations, and the CUDA context of vLLM's own process
_VLLM_SHARE = 0.9


@asynccontextmanager
async def stock_engine(
    core: LoadedBundle, model: ModelConfig, config: VllmConfig, cache_mb: float
) -> AsyncIterator[UpstreamEngine]:
    """The router is loaded first, so that the free memory is known."""
    flags, config = bundle_flags(core.bundle), leaving_room(config, core.backbone.model.device, cache_mb)
    with ThreadPoolExecutor(1) as thread:
        async with vllm_server(config, model, None, flags, {}) as client:
            engine = UpstreamEngine(core, client, thread)
            await engine.connect()
            yield engine


def leaving_room(config: VllmConfig, device: torch.device, cache_mb: float) -> VllmConfig:
    """Unless the user has set vLLM's share of the GPU, make it fit beside what this process has loaded."""
    if device.type != "cuda" or re.search("gpu.memory.utilization", " ".join(config.arguments)):
        return config
    share = memory_share(*torch.cuda.mem_get_info(device), cache_mb)
    return config.model_copy(
        update={"arguments": [*config.arguments, f"--gpu-memory-utilization={share:.3f}"]}
    )


def memory_share(free: int, total: int, cache_mb: float) -> float:
    """The share of a GPU that vLLM may take, if the router's cache is to fit as well."""
    left = free - cache_mb * 2**20 - _WORKING_BYTES
    if left <= 0:
        raise InputError("The router leaves no GPU memory for vLLM. Lower --cache-mb, or use --device cpu.")
    return min(_VLLM_SHARE, left / total)
