"""Start an engine that runs a bundle: transformers, or vLLM with the routing inside or outside it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import Quantization
from router_core.backbone.prompts import Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config
from router_core.errors import InputError
from router_core.inference.embedded import embedded_engine
from router_core.inference.loaded import LoadedBundle, Models
from router_core.inference.request import Engine
from router_core.urls import check_url
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import leaving_room, on_enough_gpus, router_gpu
from router_core.vllm.inside import inside_vllm
from router_core.vllm.outside import StockVllm, stock_obstacle, stock_vllm, upstream_vllm
from router_core.vllm.ways import Way, bundle_obstacle, routes_inside

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineOptions:
    engine: Literal["transformers", "vllm"] = "transformers"
    upstream: str | None = None
    model: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_reply_tokens: int = 1024
    vllm: VllmConfig = field(default_factory=VllmConfig)
    min_confidence: float = 0.0
    cache_mb: float = 1024
    vllm_routing: Way = "auto"
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Service:
    """A running engine, with everything needed to build prompts for it."""

    bundle: Bundle
    prompter: Prompter
    engine: Engine
    context: int
    """The maximum number of tokens in a prompt and its reply together."""
    max_reply_tokens: int


ServiceMaker = Callable[[Bundle], AbstractAsyncContextManager[Service]]


@asynccontextmanager
async def start_service(bundle: Bundle, options: EngineOptions) -> AsyncIterator[Service]:
    async with start_engine(bundle, options) as make_service, make_service(bundle) as service:
        yield service


def start_engine(first: Bundle, options: EngineOptions) -> AbstractAsyncContextManager[ServiceMaker]:
    """Start the base model. The first service must be made for the `first` bundle.

    Later bundles can then run beside it, on the same model. One that needs a restart gives an `InputError`.
    """
    if options.upstream is not None:
        return _upstream(first, options, options.upstream)
    return _own_vllm(first, options) if options.engine == "vllm" else _embedded(first, options)


class _Loader:
    """Loads the part of each bundle that runs in this process."""

    def __init__(self, first: Bundle, options: EngineOptions, generates: bool) -> None:
        self._first, self._options, self._generates, self._models = first, options, generates, Models()
        self._ready = [self._load(first)]
        self.device = self._ready[0].backbone.model.device

    async def __call__(self, bundle: Bundle) -> LoadedBundle:
        _check_base(self._first, bundle)
        return self._ready.pop() if self._ready else await asyncio.to_thread(self._load, bundle)

    def _load(self, bundle: Bundle) -> LoadedBundle:
        options = self._options
        return LoadedBundle(
            bundle,
            options.model or self._first.manifest.base.model,
            options.device,
            options.dtype,
            options.min_confidence,
            options.cache_mb,
            self._generates,
            options.quantization,
            self._models,
        )


@asynccontextmanager
async def _embedded(first: Bundle, options: EngineOptions) -> AsyncIterator[ServiceMaker]:
    load = _Loader(first, options, generates=True)

    @asynccontextmanager
    async def service(bundle: Bundle) -> AsyncIterator[Service]:
        core = await load(bundle)
        async with embedded_engine(core, thread) as engine:
            context = core.backbone.architecture.context
            yield Service(bundle, core.backbone.prompter, engine, context, options.max_reply_tokens)

    with ThreadPoolExecutor(1) as thread:
        yield service


@asynccontextmanager
async def _upstream(first: Bundle, options: EngineOptions, url: str) -> AsyncIterator[ServiceMaker]:
    check_url(url, "--upstream")
    load = _Loader(first, _beside_vllm(options, _spare_gpu(first, options, None)), generates=False)
    async with upstream_vllm(url, os.environ.get("FUNNEL_ROUTER_UPSTREAM_API_KEY")) as vllm:
        yield lambda bundle: _outside(bundle, load, vllm, options)


@asynccontextmanager
async def _outside(
    bundle: Bundle, load: _Loader, vllm: StockVllm, options: EngineOptions
) -> AsyncIterator[Service]:
    core = await load(bundle)
    async with vllm.engine(core) as engine:
        yield Service(bundle, core.backbone.prompter, engine, engine.context, options.max_reply_tokens)


@asynccontextmanager
async def _own_vllm(first: Bundle, options: EngineOptions) -> AsyncIterator[ServiceMaker]:
    longest, config, way = options.max_reply_tokens, options.vllm, options.vllm_routing
    if options.device != "auto":
        if way == "inside":
            raise InputError("vLLM chooses its own device. Set CUDA_VISIBLE_DEVICES instead of --device.")
        way = "outside"
    # Use the bundle's dtype for `auto`: torch in this process may not see vLLM's accelerator.
    dtype = first.manifest.base.dtype if options.dtype == "auto" else options.dtype
    backbone = base_config(first.manifest, options.model, "cpu", dtype)
    architecture = read_architecture(backbone)

    def check(later: Bundle, obstacle: str | None) -> None:
        _check_base(first, later)
        if options.dtype == "auto" and later.manifest.base.dtype != dtype:
            raise _needs_restart(f"it was trained in {later.manifest.base.dtype}, and vLLM runs in {dtype}")
        if obstacle:
            raise _needs_restart(obstacle)

    def prompter_of(bundle: Bundle) -> Prompter:
        own = base_config(bundle.manifest, backbone.model, "cpu", dtype)
        return Prompter(own, architecture, bundle.manifest.prompting.template)

    @asynccontextmanager
    async def inside(bundle: Bundle) -> AsyncIterator[Service]:
        check(bundle, bundle_obstacle(bundle, architecture))
        own = prompter if bundle is first else await asyncio.to_thread(prompter_of, bundle)
        async with vllm.engine(bundle, own.stops) as engine:
            yield Service(bundle, own, engine, engine.context, longest)

    def outside(bundle: Bundle) -> AbstractAsyncContextManager[Service]:
        check(bundle, None if bundle is first else stock_obstacle(first, bundle, config))
        return _outside(bundle, load, stock, options)

    if way != "inside":
        config = on_enough_gpus(config, backbone)
    spare = _spare_gpu(first, options, config)
    if routes_inside(way, first, architecture, config, spare is not None):
        prompter = Prompter(backbone, architecture, first.manifest.prompting.template)
        step = min(architecture.context, prompter.max_tokens + longest)
        async with inside_vllm(
            first, prompter, step, config, options.min_confidence, options.cache_mb
        ) as vllm:
            yield inside
    else:
        # Before vLLM, so that the free memory is known.
        load = _Loader(first, _beside_vllm(options, spare), generates=False)
        async with stock_vllm(first, backbone, leaving_room(config, load.device, options.cache_mb)) as stock:
            yield outside


def _spare_gpu(first: Bundle, options: EngineOptions, own: VllmConfig | None) -> torch.device | None:
    if options.device != "auto" or not torch.cuda.device_count():
        return None
    return router_gpu(
        first, base_config(first.manifest, options.model, "auto", options.dtype), options.cache_mb, own
    )


def _beside_vllm(options: EngineOptions, spare: torch.device | None) -> EngineOptions:
    """With the router's device."""
    if options.device != "auto" or not torch.cuda.device_count():
        return options
    if spare is None:
        logger.warning("No GPU has room for the router beside vLLM, so it runs on the CPU, which is slower.")
    return replace(options, device=str(spare or "cpu"))


def _check_base(first: Bundle, later: Bundle) -> None:
    old, new = first.manifest.base, later.manifest.base
    if new.fingerprint != old.fingerprint:
        raise _needs_restart(f"it has another base model ({new.model})")
    if new.quantization != old.quantization:
        raise _needs_restart(f"its base model has another quantization ({new.quantization})")


def _needs_restart(reason: str) -> InputError:
    return InputError(f"The new bundle needs a restart, because {reason}.")
