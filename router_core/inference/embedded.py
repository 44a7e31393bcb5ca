"""The embedded engine: continuous batching on transformers."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from router_core.backbone.prompts import Prompt
from router_core.errors import EngineError
from router_core.inference.generation import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, DeviceThread, GenerationRequest, Route

logger = logging.getLogger(__name__)

_CPU_CHUNK_TOKENS = 64


class EmbeddedEngine:
    """Long prompts are read in chunks. While other requests run, the chunks get half of the time."""

    def __init__(self, core: LoadedBundle, thread: ThreadPoolExecutor) -> None:
        self._core, self._thread = core, DeviceThread(thread, core.probe)
        self._outboxes: dict[Generation, asyncio.Queue[Delta | EngineError]] = {}
        self._work = asyncio.Event()
        on_cpu = core.backbone.model.device.type == "cpu"
        self._chunk_tokens = _CPU_CHUNK_TOKENS if on_cpu else core.backbone.config.batch_tokens

    async def route(self, prompt: Prompt, cache_salt: str = "") -> Route:
        return await self._thread.run(self._core.route_cached, prompt, cache_salt)

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        generation = Generation(request, self._chunk_tokens if request.long and request.route else None)
        outbox = self._outboxes[generation] = asyncio.Queue()
        self._work.set()
        try:
            while isinstance(delta := await outbox.get(), Delta):
                yield delta
                if delta.finish:
                    return
            raise delta
        finally:
            self._outboxes.pop(generation, None)

    async def healthy(self) -> bool:
        return await self._thread.healthy()

    async def run(self) -> None:
        while await self._work.wait():
            self._work.clear()
            owed = 0.0  # the seconds that the batch may run before the next chunk
            while self._outboxes:
                batch, chunked = self._waiting()
                if chunked and (owed <= 0 or not batch):
                    self._outboxes[chunked[0]] = self._outboxes.pop(chunked[0])  # they take turns
                    owed = await self._step(chunked[:1])
                else:
                    owed -= await self._step(batch)

    def _waiting(self) -> tuple[list[Generation], list[Generation]]:
        batch: list[Generation] = []
        chunked = []
        for generation in self._outboxes:
            if generation.chunk_tokens and not generation.tokens:
                chunked.append(generation)
            elif generation.tokens or self._core.has_room(batch):
                batch.append(generation)
        return batch, chunked

    async def _step(self, batch: list[Generation]) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        results: list[Delta | EngineError]
        try:
            deltas = await self._thread.run(self._core.step, batch)
            results = [generation.failure or delta for generation, delta in zip(batch, deltas, strict=True)]
        except EngineError as error:  # such as out of memory: this batch fails, and the next one starts clean
            logger.exception("A step failed for %d requests: %s", len(batch), error)
            results = [EngineError("The model failed on this request.") for _ in batch]
        for generation, result in zip(batch, results, strict=True):
            failed = isinstance(result, EngineError)
            if (outbox := self._outboxes.get(generation)) and (failed or generation.tokens):
                outbox.put_nowait(result)
                if isinstance(result, EngineError) or result.finish:
                    del self._outboxes[generation]
        return time.perf_counter() - started


@asynccontextmanager
async def embedded_engine(core: LoadedBundle, thread: ThreadPoolExecutor) -> AsyncIterator[EmbeddedEngine]:
    """Engines that share the `thread` take turns."""
    await asyncio.to_thread(lambda: core.decoder)
    engine = EmbeddedEngine(core, thread)
    running = asyncio.create_task(engine.run())
    try:
        yield engine
    finally:
        running.cancel()
        await asyncio.to_thread(core.close)
