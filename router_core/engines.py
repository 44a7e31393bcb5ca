"""Start an engine that runs a bundle: transformers, the vLLM plugin or a stock vLLM."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Literal

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import Quantization
from router_core.backbone.prompts import Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config
from router_core.errors import InputError
from router_core.inference.embedded import embedded_engine
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Engine
from router_core.urls import check_url
from router_core.vllm.config import VllmConfig
from router_core.vllm.plugin import plugin_engine
from router_core.vllm.stock import stock_engine
from router_core.vllm.upstream import upstream_engine
from router_core.vllm.ways import Way, routes_inside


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


@asynccontextmanager
async def start_service(bundle: Bundle, options: EngineOptions) -> AsyncIterator[Service]:
    longest = options.max_reply_tokens
    if options.upstream is not None:
        check_url(options.upstream, "--upstream")
        core, key = _load(bundle, options, generates=False), os.environ.get("FUNNEL_ROUTER_UPSTREAM_API_KEY")
        async with upstream_engine(core, options.upstream, key) as upstream:
            yield Service(bundle, core.backbone.prompter, upstream, upstream.context, longest)
    elif options.engine == "vllm":
        async with _vllm_service(bundle, options) as service:
            yield service
    else:
        core = _load(bundle, options, generates=True)
        async with embedded_engine(core) as embedded:
            yield Service(
                bundle, core.backbone.prompter, embedded, core.backbone.architecture.context, longest
            )


@asynccontextmanager
async def _vllm_service(bundle: Bundle, options: EngineOptions) -> AsyncIterator[Service]:
    manifest, longest, vllm = bundle.manifest, options.max_reply_tokens, options.vllm
    way = options.vllm_routing
    if options.device != "auto":
        if way == "inside":
            raise InputError("vLLM chooses its own device. Set CUDA_VISIBLE_DEVICES instead of --device.")
        way = "outside"
    # Use the bundle's dtype for `auto`: torch in this process may not see vLLM's accelerator.
    dtype = manifest.base.dtype if options.dtype == "auto" else options.dtype
    backbone = base_config(manifest, options.model, "cpu", dtype)
    architecture = read_architecture(backbone)
    if routes_inside(way, bundle, architecture, vllm):
        prompter = Prompter(backbone, architecture, manifest.prompting.template)
        step = min(architecture.context, prompter.max_tokens + longest)
        async with plugin_engine(
            bundle, prompter, step, vllm, options.min_confidence, options.cache_mb
        ) as plugin:
            yield Service(bundle, prompter, plugin, plugin.context, longest)
    else:
        core = _load(bundle, options, generates=False)
        async with stock_engine(core, backbone, vllm, options.cache_mb) as stock:
            yield Service(bundle, core.backbone.prompter, stock, stock.context, longest)


def _load(bundle: Bundle, options: EngineOptions, generates: bool) -> LoadedBundle:
    return LoadedBundle(
        bundle,
        options.model,
        options.device,
        options.dtype,
        options.min_confidence,
        options.cache_mb,
        generates,
        options.quantization,
    )
