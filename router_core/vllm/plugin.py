"""The engine that routes inside vLLM's prefill. The part that runs inside vLLM is in `worker.py`."""

import asyncio
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from router_core.backbone.architecture import Architecture
from router_core.backbone.prompts import Prompt, Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import MANIFEST
from router_core.errors import EngineError, InputError
from router_core.inference.request import Delta, GenerationRequest, Route
from router_core.pooling.ngrams import text_ends
from router_core.vllm.client import SCHEMA_FLAGS, VllmClient
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import find_vllm, vllm_server

TESTED_VERSION = "0.33.0"
_USE_UPSTREAM = "Use --upstream URL to serve the bundle on an unmodified vLLM."


class PluginEngine(asyncio.DatagramProtocol):
    """vLLM's reply has no field for a route, so the worker sends it here, with the request's ticket (id)."""

    def __init__(
        self, bundle: Bundle, client: VllmClient, stops: list[int], context: int, max_long: int
    ) -> None:
        """vLLM reads `max_long` long prompts at once. More would fill its steps, and admit no other."""
        self._long_prefills = asyncio.Semaphore(max_long)
        self._bundle, self._client, self._stops, self.context = bundle, client, stops, context
        self._waiting: dict[str, asyncio.Future[tuple[Route, bool]]] = {}

    def datagram_received(self, data: bytes, address: Any) -> None:
        report = json.loads(data)
        waiting = self._waiting.get(report["ticket"])
        if waiting and not waiting.done():
            waiting.set_result((Route(**report["route"]), report["chunked"]))

    async def route(self, prompt: Prompt) -> Route:
        async with aclosing(self._attempt(GenerationRequest(prompt, 1))) as deltas:
            return (await anext(deltas))[0].route

    async def stream(self, job: GenerationRequest) -> AsyncGenerator[Delta, None]:
        async with AsyncExitStack() as prefilling, aclosing(self._attempt(job)) as deltas:
            if job.long:
                await prefilling.enter_async_context(self._long_prefills)
            async for delta, valid in deltas:
                await prefilling.aclose()
                if not valid:
                    break
                yield delta
            else:
                return
        async with aclosing(self._attempt(replace(job, route=delta.route))) as deltas:
            async for delta, _ in deltas:
                yield delta

    async def _attempt(self, job: GenerationRequest) -> AsyncGenerator[tuple[Delta, bool], None]:
        """The deltas are not valid if some of the prompt ran with other weights than its expert's.

        That happens if the expert lacks the trunk, or if vLLM read the prompt in chunks.
        """
        ticket, route, valid = secrets.token_hex(8), job.route, True
        turns = [(span.start, span.stop, text_ends(text)) for span, text in job.prompt.turns]
        extra = {"expert": route.expert_id} if route else {"ticket": ticket, "turns": json.dumps(turns)}
        reported = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        try:
            async with aclosing(self._client.complete(None, job, self._stops, extra)) as replies:
                async for news in replies:
                    if route is None:
                        route, chunked = await asyncio.wait_for(reported, 10)
                        valid = not chunked and self._bundle.continues_prefill(route.expert_id)
                    yield Delta(route, *news), valid
        except TimeoutError:
            raise EngineError("vLLM generated tokens, but its worker reported no route.") from None
        finally:
            del self._waiting[ticket]

    async def healthy(self) -> bool:
        return await self._client.healthy()


def check_plugin(bundle: Bundle, architecture: Architecture, config: VllmConfig) -> None:
    """The plugin depends on vLLM's internals, so it runs only in the setups where it was tested."""
    if bundle.manifest.routing.layer is None:
        raise InputError(f"`--engine vllm` cannot route by an external encoder. {_USE_UPSTREAM}")
    if not bundle.single_prefill:
        raise InputError(
            "`--engine vllm` needs adapters above the routing layer. Retrain with `experts.regimes=plugin`, "
            "or use --upstream URL to serve the bundle on an unmodified vLLM."
        )
    if architecture.model_type != "llama":
        raise InputError(
            "The vLLM plugin supports only Llama models, but the bundle's model is "
            f"{architecture.model_type}. {_USE_UPSTREAM}"
        )
    result = subprocess.run([find_vllm(config), "--version"], capture_output=True, text=True)
    version = (result.stdout.split() or ["unknown"])[-1]
    if version.partition("+")[0] != TESTED_VERSION:
        raise InputError(
            f"The vLLM plugin needs vLLM {TESTED_VERSION}, and this one is {version}. {_USE_UPSTREAM}"
        )


@asynccontextmanager
async def plugin_engine(
    bundle: Bundle, prompter: Prompter, step_tokens: int, config: VllmConfig, min_confidence: float
) -> AsyncIterator[PluginEngine]:
    """Start vLLM with the routing plugin. The bundle must have passed `check_plugin`.

    vLLM reads at least `step_tokens` in one step.
    """
    step_tokens = max(step_tokens, prompter.config.batch_tokens, 2 * prompter.max_tokens)
    max_long = step_tokens // prompter.max_tokens - 1
    with TemporaryDirectory(prefix="funnel-router-") as folder:
        # Copy this package, so that vLLM's path gets none of the other packages in this environment.
        shutil.copytree(Path(__file__).parents[1], Path(folder) / "router_core")
        (Path(folder) / MANIFEST).write_text(bundle.manifest.model_dump_json(), encoding="utf-8")
        reports = str(Path(folder) / "routes")
        given = {"bundle": str(bundle.folder), "manifest_in": folder, "reports": reports}
        flags = [
            *("--worker-cls", "router_core.vllm.worker.RoutedWorker"),
            *("--additional-config", json.dumps(given | {"min_confidence": min_confidence})),
            "--enforce-eager",  # CUDA graph replay skips hooks
            "--no-enable-prefix-caching",  # the route is not in the cache key
            "--enable-chunked-prefill",
            *("--max-num-batched-tokens", str(step_tokens)),
            *SCHEMA_FLAGS,
        ]
        # A long prompt must leave room in each step for others. vLLM refuses a threshold above its context.
        if not re.search("max.model.len|long.prefill", " ".join(config.arguments)):
            flags += ["--long-prefill-token-threshold", str(prompter.max_tokens)]
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        environment = {"PYTHONPATH": path, "VLLM_USE_V2_MODEL_RUNNER": "0"}
        async with vllm_server(config, prompter.config, None, flags, environment) as client:
            context = (await client.models())[0]["max_model_len"]
            transport, engine = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: PluginEngine(bundle, client, prompter.stops, context, max_long),
                local_addr=reports,
                family=socket.AF_UNIX,
            )
            with closing(transport):
                yield engine
