"""Start an unmodified vLLM beside a router in this process."""

import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import torch

from router_core.backbone.config import ModelConfig
from router_core.bundle.folder import Bundle
from router_core.errors import EngineError, InputError
from router_core.vllm.adapters import adapter_copies
from router_core.vllm.client import allowed_rank
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import vllm_server
from router_core.vllm.upstream import StockVllm, UpstreamEngine, bundle_flags, highest_rank

_WORKING_BYTES = 2 * 2**30  # for the router's activations, and the CUDA context of vLLM's own process
_VLLM_SHARE = 0.9
# With several API servers, vLLM refuses to start if adapters may be loaded later.
_SEVERAL_SERVERS = re.compile(r"-(dp|dpl|asc)\b|--(data.parallel|api.server.count)")


class _OwnVllm(StockVllm):
    def _refusal(self, engine: UpstreamEngine, error: EngineError) -> Exception:
        return error


@asynccontextmanager
async def stock_vllm(first: Bundle, model: ModelConfig, config: VllmConfig) -> AsyncIterator[StockVllm]:
    """It has room for adapters like those of the `first` bundle."""
    environment = {} if _fixing_argument(config) else {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with ThreadPoolExecutor(1) as thread, adapter_copies() as adapters:
        flags = bundle_flags(first, adapters.write(first))
        async with vllm_server(config, model, None, flags, environment) as client:
            yield _OwnVllm(client, adapters, thread)


def stock_obstacle(first: Bundle, later: Bundle, config: VllmConfig) -> str | None:
    """Why the vLLM that was started for the first bundle cannot run the later one."""
    if argument := _fixing_argument(config):
        return f"vLLM loads no new adapters with {argument}"
    if (rank := highest_rank(later)) > (most := allowed_rank(highest_rank(first))):
        return f"it has an adapter of rank {rank}, and vLLM was started for ranks up to {most}"
    return None


def _fixing_argument(config: VllmConfig) -> str | None:
    return next(filter(_SEVERAL_SERVERS.match, config.arguments), None)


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
