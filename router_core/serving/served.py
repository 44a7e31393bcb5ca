"""The bundle in service, and how it is replaced without a pause.

A request takes one bundle at its start, and gets everything from it. A new bundle is loaded and tried beside
the old one. New requests then go to it, and the old one is freed after its last request.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager

from router_core.backbone.prompts import Prompter
from router_core.bundle.confidence import Calibration
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import AUTO, MANIFEST
from router_core.engines import Service, ServiceMaker
from router_core.errors import EngineError, InputError
from router_core.inference.grammar import Grammars
from router_core.inference.request import GenerationRequest, forced_route
from router_core.memory import release_memory
from router_core.serving.config import DEFAULT_ACCURACY, ServerOptions
from router_core.serving.metrics import Metrics
from router_core.serving.preparing import Preparer
from router_core.serving.unsupported import OtherOptions

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 16  # enough for text in JSON's escapes


class ServedBundle:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        bundle, prompter = service.bundle, service.prompter
        self.service, self.fingerprint = service, bundle.fingerprint
        self.calibration = Calibration.read(bundle)
        self.threshold = _threshold(self.calibration, options)
        """The `answer_confidence` below which a request is handed over."""
        self.max_bytes = max(1 << 20, _BYTES_PER_TOKEN * service.context)
        self.grammars = Grammars(prompter, service.max_reply_tokens)
        self.other_options = OtherOptions(bool(prompter.config.thinking), options.ignored)
        spare = Prompter(prompter.config, prompter.architecture, prompter.template)
        self.preparers = [Preparer(service, own, self.grammars, options) for own in (prompter, spare)]
        """One for quick requests and one for slow ones, each with its own tokenizer."""
        created = int((bundle.folder / MANIFEST).stat().st_mtime)
        self.cards = {
            name: {"id": name, "object": "model", "created": created, "owned_by": "funnel-router"}
            for name in (AUTO, *bundle.names.values())
        }
        self._requests, self._finished = 0, asyncio.Event()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._finished.set()

    async def until_unused(self) -> None:
        while self._requests:
            self._finished.clear()
            await self._finished.wait()


def _threshold(calibration: Calibration | None, options: ServerOptions) -> float:
    if options.handover is None:
        return 0.0
    if calibration is None:
        if options.target_accuracy:
            raise InputError(
                "--target-accuracy needs a bundle with `answer_confidence`. Train this one again, with or "
                "without --from, or leave out the flag."
            )
        logger.warning(
            "The bundle has no `answer_confidence`, so only its fallback's prompts are handed over."
        )
        return 0.0
    accuracy = options.target_accuracy or DEFAULT_ACCURACY
    if math.isinf(threshold := calibration.threshold(accuracy)):
        logger.warning(
            "Not even the bundle's surest answers reach an accuracy of %g, so all are handed over.",
            accuracy,
        )
    return threshold


class Reloader:
    current: ServedBundle

    def __init__(self, make_service: ServiceMaker, options: ServerOptions, metrics: Metrics) -> None:
        self._make_service, self._options, self._metrics = make_service, options, metrics
        self._loaded: dict[ServedBundle, AsyncExitStack] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        metrics.bundles_loaded.set_function(lambda: len(self._loaded))

    async def start(self, bundle: Bundle) -> None:
        await self._switch_to(bundle, tried=False)

    def reload_when(self, asked: asyncio.Event, reopen: Callable[[], Bundle]) -> None:
        self._keep(asyncio.create_task(self._watch(reopen, asked)))

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for resources in self._loaded.values():
            await resources.aclose()

    async def _watch(self, reopen: Callable[[], Bundle], asked: asyncio.Event) -> None:
        while await asked.wait():
            asked.clear()  # a signal during this reload causes another one
            result = await self._reload(reopen)
            self._metrics.reloads.labels(result).inc()
            if result == "failed":
                release_memory()

    async def _reload(self, reopen: Callable[[], Bundle]) -> str:
        old = self.current
        try:
            bundle = await asyncio.to_thread(reopen)
            if bundle.fingerprint == old.fingerprint:
                logger.info("The bundle has not changed. Still serving %s.", old.fingerprint)
                return "unchanged"
            await self._switch_to(bundle, tried=True)
        except Exception as error:  # whatever it is, such as too little memory, the old bundle still works
            reason = error if isinstance(error, InputError | EngineError) else repr(error)
            logger.warning("The reload failed, so %s is still served. %s", old.fingerprint, reason)
            return "failed"
        logger.info("Reloaded the bundle. Serving %s instead of %s.", bundle.fingerprint, old.fingerprint)
        retiring = asyncio.create_task(self._retire(old))
        retiring.add_done_callback(lambda _: release_memory())
        self._keep(retiring)
        return "loaded"

    async def _switch_to(self, bundle: Bundle, tried: bool) -> None:
        async with AsyncExitStack() as resources:
            service = await resources.enter_async_context(self._make_service(bundle))
            served = await asyncio.to_thread(ServedBundle, service, self._options)
            if tried:
                await _try_out(service)
            self.current, self._loaded[served] = served, resources.pop_all()
        self._metrics.serving(bundle)

    async def _retire(self, old: ServedBundle) -> None:
        await old.until_unused()
        await self._loaded[old].aclose()
        del self._loaded[old]

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)


async def _try_out(service: Service) -> None:
    """Generate one token with the router, and one with each expert. Hashes do not show that weights fit."""
    prompt = service.prompter.chat([], "Hello", [])
    for route in [None, *(forced_route(service.bundle, expert) for expert in service.bundle.names)]:
        async with aclosing(service.engine.stream(GenerationRequest(prompt, 1, route))) as deltas:
            async for _ in deltas:
                pass
