"""Route in this process, then generate on an unmodified vLLM. This takes two passes but only public APIs."""

import asyncio
import shlex
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from pathlib import PurePosixPath

from router_core.backbone.prompts import Prompt
from router_core.backbone.resolve import hub_revision
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import BASE
from router_core.errors import EngineError, InputError
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, GenerationRequest, Route, in_thread
from router_core.vllm.client import SERVING_FLAGS, UnknownModel, VllmClient, adapter_name, lora_flags


class UpstreamEngine:
    def __init__(self, core: LoadedBundle, client: VllmClient, thread: ThreadPoolExecutor) -> None:
        self._core, self._client, self._thread = core, client, thread
        self._folders = core.bundle.adapter_folders()
        self._names = {expert: adapter_name(expert, folder) for expert, folder in self._folders.items()}
        core.bundle.check()  # the names must come from the adapters that the manifest lists
        self._connecting = asyncio.Lock()
        self.context = core.backbone.architecture.context

    async def connect(self) -> None:
        """Check that the upstream serves the bundle's base model, and load the adapters that it lacks."""
        async with self._connecting:
            models = {model["id"]: model for model in await self._client.models()}
            base = next((model for model in models.values() if not model.get("parent")), {})
            ours = {self._core.bundle.manifest.base.model, self._core.backbone.config.model}
            theirs = {base.get("id") or "", base.get("root") or ""}
            names = [{PurePosixPath(name).name for name in side} for side in (ours, theirs)]
            if names[0].isdisjoint(names[1]):
                raise EngineError(f"It serves {base.get('id')!r}, which is not the bundle's base model.")
            self._names[BASE] = base["id"]
            self.context = min(self.context, base.get("max_model_len") or self.context)
            missing = [expert for expert in self._folders if self._names[expert] not in models]
            if missing:
                await in_thread(self._thread, self._core.bundle.check)
            for expert in missing:
                await self._client.load_adapter(self._names[expert], self._folders[expert])

    async def route(self, prompt: Prompt) -> Route:
        return await in_thread(self._thread, self._core.route_cached, prompt)

    async def stream(self, job: GenerationRequest) -> AsyncGenerator[Delta, None]:
        route = job.route or await self.route(job.prompt)
        for last_try in (False, True):
            try:
                replies = self._client.complete(
                    self._names[route.expert_id], job, self._core.backbone.prompter.stops
                )
                async with aclosing(replies):
                    async for news in replies:
                        yield Delta(route, *news)
                return
            except UnknownModel:
                if last_try:
                    raise
                await self.connect()  # vLLM has restarted and lost the adapters

    async def healthy(self) -> bool:
        return await self._client.healthy()

    def launch_command(self) -> str:
        """The command that starts a vLLM with the bundle's adapters already loaded."""
        backbone, url = self._core.backbone.config, self._client.base_url
        flags = ["--host", url.host, *(("--port", str(url.port)) if url.port else ())]
        if revision := hub_revision(backbone):
            flags += ["--revision", revision]
        return shlex.join(["vllm", "serve", backbone.model, *flags, *bundle_flags(self._core.bundle)])


def bundle_flags(bundle: Bundle) -> list[str]:
    """What a stock vLLM needs to serve the bundle."""
    experts = bundle.manifest.experts
    modules = [f"{adapter_name(name, folder)}={folder}" for name, folder in bundle.adapter_folders().items()]
    flags = lora_flags(max(expert.rank for expert in experts), len(experts))
    return [*flags, *SERVING_FLAGS, "--lora-modules", *modules]


@asynccontextmanager
async def upstream_engine(core: LoadedBundle, url: str, key: str | None) -> AsyncIterator[UpstreamEngine]:
    with ThreadPoolExecutor(1) as thread:
        async with VllmClient(url, key) as client:
            engine = UpstreamEngine(core, client, thread)
            try:
                await engine.connect()
            except EngineError as error:
                raise InputError(
                    f"Cannot use the upstream. {error} Start it with the command below. If it can read this "
                    "disk, you may set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 instead of --lora-modules:\n"
                    + engine.launch_command()
                ) from None
            yield engine
