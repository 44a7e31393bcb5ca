"""The engine that routes outside vLLM, in this process, and then generates on an unmodified vLLM.

This takes two passes, but only public APIs. That vLLM is the user's upstream, or one that we start.
"""

import asyncio
import re
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from pathlib import Path, PurePosixPath

from router_core.backbone.config import ModelConfig
from router_core.backbone.prompts import Prompt
from router_core.backbone.resolve import hub_revision
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import BASE
from router_core.errors import EngineError, InputError
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, DeviceThread, GenerationRequest, Route
from router_core.vllm.adapters import AdapterCopies, WatchedAdapter, adapter_copies
from router_core.vllm.client import (
    SERVING_FLAGS,
    UnknownModel,
    VllmClient,
    adapter_name,
    allowed_rank,
    lora_flags,
)
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import vllm_server

# With several API servers, vLLM refuses to start if adapters may be loaded later.
_SEVERAL_SERVERS = re.compile(r"-(dp|dpl|asc)\b|--(data.parallel|api.server.count)")


class StockVllm:
    """An unmodified vLLM, on which bundles with the same base model can run at the same time."""

    def __init__(self, client: VllmClient, adapters: AdapterCopies, thread: ThreadPoolExecutor) -> None:
        self.client, self.adapters, self.thread = client, adapters, thread

    @asynccontextmanager
    async def engine(self, core: LoadedBundle) -> AsyncIterator["OutsideEngine"]:
        async with self.adapters.of(core.bundle, self.client) as copies:
            engine = OutsideEngine(core, self, copies)
            try:
                await engine.connect()
            except EngineError as error:
                raise self._refusal(engine, error) from None
            yield engine

    def _refusal(self, engine: "OutsideEngine", error: EngineError) -> Exception:
        return InputError(
            f"Cannot use the upstream. {error} Start it with the command below. If it can read this "
            "disk, you may set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 instead of --lora-modules:\n"
            + engine.launch_command()
        )


class OutsideEngine:
    def __init__(self, core: LoadedBundle, vllm: StockVllm, copies: Mapping[str, Path]) -> None:
        self._core, self._client, self._thread = core, vllm.client, DeviceThread(vllm.thread, core.probe)
        self._adapters, self._copies = vllm.adapters, copies
        self._names = {expert: copy.name for expert, copy in copies.items()}
        self._uncopied: dict[str, WatchedAdapter] = {}
        self.context = core.backbone.architecture.context

    async def connect(self) -> None:
        """Check that the upstream serves the bundle's base model, and load the adapters that it lacks."""
        base = next((model for model in await self._client.models() if not model.get("parent")), {})
        ours = {self._core.bundle.manifest.base.model, self._core.backbone.config.model}
        theirs = {base.get("id") or "", base.get("root") or ""}
        names = [{PurePosixPath(name).name for name in side} for side in (ours, theirs)]
        if names[0].isdisjoint(names[1]):
            raise EngineError(f"It serves {base.get('id')!r}, which is not the bundle's base model.")
        self._names[BASE] = base["id"]
        self.context = min(self.context, base.get("max_model_len") or self.context)
        try:
            self._uncopied = await self._adapters.load(self._core.bundle, self._copies, self._client)
        except InputError as error:  # the folder was replaced, which is not the fault of a request
            raise EngineError(str(error)) from None

    async def route(self, prompt: Prompt, cache_salt: str = "") -> Route:
        return await self._thread.run(self._core.route_cached, prompt, cache_salt)

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        route = request.route or await self.route(request.prompt, request.cache_salt)
        expert, stops = route.expert_id, self._core.backbone.prompter.stops
        for last_try in (False, True):
            try:
                await self._check_weights(expert)
                async with aclosing(self._client.complete(self._names[expert], request, stops)) as replies:
                    first = await anext(replies)
                    await self._check_weights(expert)  # by now vLLM has read them
                    yield Delta(route, *first)
                    async for news in replies:
                        yield Delta(route, *news)
                return
            except UnknownModel:
                if last_try:
                    raise
                await self.connect()  # vLLM has restarted and lost the adapters

    async def _check_weights(self, expert: str) -> None:
        if adapter := self._uncopied.get(expert):
            await asyncio.to_thread(adapter.check)

    async def healthy(self) -> bool:
        return await self._thread.healthy() and await self._client.healthy()

    def launch_command(self) -> str:
        """The command that starts a vLLM with the bundle's adapters already loaded."""
        backbone, url = self._core.backbone.config, self._client.base_url
        flags = ["--host", url.host, *(("--port", str(url.port)) if url.port else ())]
        if revision := hub_revision(backbone):
            flags += ["--revision", revision]
        flags += bundle_flags(self._core.bundle, self._core.bundle.adapter_folders())
        return shlex.join(["vllm", "serve", backbone.model, *flags])


def highest_rank(bundle: Bundle) -> int:
    return max(expert.rank for expert in bundle.manifest.experts)


def bundle_flags(bundle: Bundle, folders: Mapping[str, Path]) -> list[str]:
    """What a stock vLLM needs to serve the bundle, whose adapters are in these `folders`."""
    modules = [f"{adapter_name(expert, folder)}={folder}" for expert, folder in folders.items()]
    return [*lora_flags(highest_rank(bundle), len(folders)), *SERVING_FLAGS, "--lora-modules", *modules]


@asynccontextmanager
async def upstream_vllm(url: str, key: str | None) -> AsyncIterator[StockVllm]:
    with ThreadPoolExecutor(1) as thread, adapter_copies() as adapters:
        async with VllmClient(url, key) as client:
            yield StockVllm(client, adapters, thread)


class _OwnVllm(StockVllm):
    def _refusal(self, engine: OutsideEngine, error: EngineError) -> Exception:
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
