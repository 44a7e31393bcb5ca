"""The engine that routes inside vLLM's prefill. The part that runs in vLLM's process is `worker.py`."""

import asyncio
import hashlib
import json
import os
import re
import secrets
import shutil
import socket
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from router_core.backbone.prompts import Prompt, Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import MANIFEST
from router_core.errors import EngineError, InputError
from router_core.inference.prefix_cache import PAGE, is_mostly_known, page_hashes
from router_core.inference.request import Delta, GenerationRequest, Route
from router_core.pooling.ngrams import text_ends
from router_core.vllm.client import SERVING_FLAGS, News, VllmClient
from router_core.vllm.config import VllmConfig
from router_core.vllm.process import vllm_server

_MOST_PAGES = 2**17


class Guesses:
    """Guesses a prompt's expert before it is routed. Most turns stay with their conversation's expert."""

    def __init__(self) -> None:
        self._experts: OrderedDict[bytes, str] = OrderedDict()

    def guess(self, ids: Sequence[int], salt: str) -> str | None:
        """The last expert of the longest known prefix. None if a wrong guess would waste too much work."""
        known = list(takewhile(self._experts.__contains__, page_hashes(ids, salt)))
        return self._experts[known[-1]] if is_mostly_known(PAGE * len(known), ids) else None

    def learn(self, ids: Sequence[int], salt: str, expert_id: str) -> None:
        for page in reversed(page_hashes(ids, salt)):  # so a prompt's last pages are dropped first
            self._experts[page] = expert_id
            self._experts.move_to_end(page)
        while len(self._experts) > _MOST_PAGES:
            self._experts.popitem(last=False)


class InsideEngine(asyncio.DatagramProtocol):
    """vLLM's reply has no field for a route, so the worker sends it here, with the request's ticket (id).

    vLLM's prefix cache is split by a `cache_salt`. A request that runs with one expert throughout has that
    expert's id and its bundle's key as its salt. One that changes its adapter on the way has its own salt.
    The client's salt is part of both.
    """

    def __init__(self, bundle: Bundle, key: str, stops: list[int], vllm: "InsideVllm") -> None:
        """The worker knows the bundle by its `key`."""
        self._bundle, self._key, self._stops = bundle, key, stops
        self._client, self._long_prefills, self.context = vllm.client, vllm.long_prefills, vllm.context
        self._waiting: dict[str, asyncio.Future[tuple[Route | None, bool]]] = {}
        self._guesses, self._caches = Guesses(), vllm.caches

    def datagram_received(self, data: bytes, address: Any) -> None:
        report = json.loads(data)
        waiting = self._waiting.get(report["ticket"])
        if waiting and not waiting.done():
            waiting.set_result((report["route"] and Route(**report["route"]), report["chunked"]))

    async def route(self, prompt: Prompt, cache_salt: str = "") -> Route:
        async with aclosing(self._routed(GenerationRequest(prompt, 1, cache_salt=cache_salt))) as deltas:
            return (await anext(deltas))[0].route

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if (route := request.route) is None:
            async with aclosing(self._routed(request)) as deltas:
                async for delta, valid in deltas:
                    if not valid:
                        route = delta.route
                        break
                    yield delta
                else:
                    return
        replies = self._complete(request, route.expert_id, {"expert": route.expert_id})
        async with AsyncExitStack() as prefilling, aclosing(replies):
            if request.long:
                await prefilling.enter_async_context(self._long_prefills)
            async for news in replies:
                await prefilling.aclose()
                yield Delta(route, *news)

    async def _routed(self, request: GenerationRequest) -> AsyncGenerator[tuple[Delta, bool], None]:
        """The deltas are not valid if some of the prompt ran with other weights than its expert's.

        That happens after a wrong guess, if the expert lacks the trunk, or if vLLM read the prompt in chunks.
        """
        ids, salt = request.prompt.ids, request.cache_salt
        turns = json.dumps(
            [(t.span.start, t.span.stop, text_ends(t.text), t.spelling) for t in request.prompt.turns]
        )
        for guess in dict.fromkeys([self._guesses.guess(ids, salt), None]):
            ticket, route, valid = secrets.token_hex(8), None, True
            extra = {"ticket": ticket, "turns": turns} | ({"expert": guess} if guess else {})
            reported = self._waiting[ticket] = asyncio.get_running_loop().create_future()
            try:
                async with aclosing(self._complete(request, guess or ticket, extra)) as replies:
                    async for news in replies:
                        if route is None:
                            route, chunked = await asyncio.wait_for(reported, 10)
                            if route is None:  # the cache covered tokens whose states the worker has dropped
                                break
                            continues = self._bundle.continues_prefill(route.expert_id)
                            valid = route.expert_id == guess if guess else continues and not chunked
                            if self._caches and (
                                likely := route.expert_id if continues else self._bundle.trunk_id
                            ):
                                self._guesses.learn(ids, salt, likely)
                        yield Delta(route, *news), valid
                    else:
                        return
            except TimeoutError:
                break
            finally:
                del self._waiting[ticket]
        raise EngineError("vLLM generated tokens, but its worker reported no route.")

    def _complete(
        self, request: GenerationRequest, weights: str, extra: dict[str, str]
    ) -> AsyncGenerator[News, None]:
        salt = hashlib.sha256(f"{self._key}/{weights}/{request.cache_salt}".encode()).hexdigest()
        extra = extra | {"bundle": self._key, "salt": request.cache_salt}
        return self._client.complete(None, request, self._stops, cache_salt=salt, vllm_xargs=extra)

    async def healthy(self) -> bool:
        return await self._client.healthy()


class InsideVllm:
    """A vLLM with our worker, in which bundles with the same base model can run at the same time."""

    def __init__(
        self, client: VllmClient, first: dict[str, Any], context: int, max_long: int, caches: bool
    ) -> None:
        """vLLM reads `max_long` long prompts at once. More would fill its steps, and admit no other."""
        self.client, self.context, self.caches = client, context, caches
        self.long_prefills = asyncio.Semaphore(max_long)
        self._first, self._started = first, False

    @asynccontextmanager
    async def engine(self, bundle: Bundle, stops: list[int]) -> AsyncIterator[InsideEngine]:
        """The first call must be for the bundle that vLLM was started with."""
        later, self._started, given = self._started, True, self._first
        if later:
            given = given | _hand_over(bundle, Path(given["folder"]).parent)
        async with AsyncExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, given["folder"])
            transport, engine = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: InsideEngine(bundle, given["key"], stops, self),
                local_addr=given["reports"],
                family=socket.AF_UNIX,
            )
            cleanup.enter_context(closing(transport))
            if later and (fault := await self.client.call_worker("load_bundle", json.dumps(given))):
                raise InputError(fault)
            try:
                yield engine
            finally:
                with suppress(EngineError):  # vLLM has stopped
                    await self.client.call_worker("unload_bundle", given["key"])


def _hand_over(bundle: Bundle, private: Path) -> dict[str, Any]:
    """What the worker needs to load a bundle. It gets our manifest, as the folder's may have changed."""
    (folder := private / secrets.token_hex(4)).mkdir()
    (folder / MANIFEST).write_text(bundle.manifest.model_dump_json(), encoding="utf-8")
    return {
        "key": folder.name,
        "bundle": str(bundle.folder),
        "folder": str(folder),
        "reports": str(folder / "r"),  # a socket's path must be short
    }


@asynccontextmanager
async def inside_vllm(
    bundle: Bundle,
    prompter: Prompter,
    step_tokens: int,
    config: VllmConfig,
    min_confidence: float,
    cache_mb: float,
) -> AsyncIterator[InsideVllm]:
    """Start vLLM with our worker. Check `routes_inside` first.

    vLLM reads at least `step_tokens` in one step.
    """
    step_tokens = max(step_tokens, prompter.config.batch_tokens, 2 * prompter.max_tokens)
    max_long = step_tokens // prompter.max_tokens - 1
    with TemporaryDirectory(prefix="funnel-router-") as folder:
        # Copy this package, so that vLLM's path gets none of the other packages in this environment.
        shutil.copytree(Path(__file__).parents[1], Path(folder) / "router_core")
        given = _hand_over(bundle, Path(folder)) | {"min_confidence": min_confidence, "cache_mb": cache_mb}
        flags = [
            *("--worker-cls", "router_core.vllm.worker.RoutedWorker"),
            *("--additional-config", json.dumps(given)),
            # Prefills must call the worker's hooks, which neither compiled code nor a CUDA graph would do.
            *("--compilation-config", '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'),
            "--enable-chunked-prefill",
            *("--max-num-batched-tokens", str(step_tokens)),
            *SERVING_FLAGS,
        ]
        # A long prompt must leave room in each step for others. vLLM refuses a threshold above its context.
        if not re.search("max.model.len|long.prefill", " ".join(config.arguments)):
            flags += ["--long-prefill-token-threshold", str(prompter.max_tokens)]
        caches = cache_mb > 0 and not re.search("no.enable.prefix.caching", " ".join(config.arguments))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # The development mode has the route that calls the worker. Only this process can reach it.
        environment = {"PYTHONPATH": path, "VLLM_USE_V2_MODEL_RUNNER": "0", "VLLM_SERVER_DEV_MODE": "1"}
        async with vllm_server(config, prompter.config, None, flags, environment) as client:
            yield InsideVllm(client, given, (await client.models())[0]["max_model_len"], max_long, caches)
