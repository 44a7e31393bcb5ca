"""The embedded engine: continuous batching on transformers."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from router_core.errors import EngineError
from router_core.inference.decoder import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, GenerationRequest

logger = logging.getLogger(__name__)


class EmbeddedEngine:
    def __init__(self, core: LoadedBundle) -> None:
        self._core = core
        self._outboxes: dict[Generation, asyncio.Queue[Delta | EngineError]] = {}
        self._work = asyncio.Event()

    async def stream(self, job: GenerationRequest) -> AsyncGenerator[Delta, None]:
        generation = Generation(job)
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
        return True

    async def run(self, thread: ThreadPoolExecutor) -> None:
        while await self._work.wait():
            self._work.clear()
            while self._outboxes:
                await self._step(thread)

    async def _step(self, thread: ThreadPoolExecutor) -> None:
        batch: list[Generation] = []
        for generation in self._outboxes:
            if generation.tokens or self._core.has_room(batch):
                batch.append(generation)
        results: list[Delta | EngineError]
        try:
            results = [*await asyncio.get_running_loop().run_in_executor(thread, self._core.step, batch)]
        except Exception as error:  # such as out of memory: this batch fails, and the next one starts clean
            logger.exception("A step failed for %d requests: %s", len(batch), error)
            results = [EngineError("The model failed on this request.") for _ in batch]
        for generation, result in zip(batch, results, strict=True):
            if outbox := self._outboxes.get(generation):
                outbox.put_nowait(result)
                if isinstance(result, EngineError) or result.finish:
                    del self._outboxes[generation]


@asynccontextmanager
async def embedded_engine(core: LoadedBundle) -> AsyncIterator[EmbeddedEngine]:
    engine = EmbeddedEngine(core)
    with ThreadPoolExecutor(1) as thread:
        await asyncio.get_running_loop().run_in_executor(thread, lambda: core.decoder)
        running = asyncio.create_task(engine.run(thread))
        try:
            yield engine
        finally:
            running.cancel()
