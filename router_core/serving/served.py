"""A bundle in service. A request takes one at its start, and gets everything from it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from router_core.backbone.prompts import Prompter
from router_core.bundle.manifest import AUTO, MANIFEST
from router_core.engines import Service
from router_core.inference.grammar import Grammars
from router_core.serving.config import ServerOptions
from router_core.serving.jobs import JobMaker
from router_core.serving.unsupported import OtherOptions

_BYTES_PER_TOKEN = 16  # enough for text in JSON's escapes


class ServedBundle:
    def __init__(self, service: Service, options: ServerOptions) -> None:
        bundle, prompter = service.bundle, service.prompter
        self.service, self.fingerprint = service, bundle.fingerprint
        self.max_bytes = max(1 << 20, _BYTES_PER_TOKEN * service.context)
        self.grammars = Grammars(prompter, service.max_reply_tokens)
        self.other_options = OtherOptions(bool(prompter.config.thinking), options.ignored)
        spare = Prompter(prompter.config, prompter.architecture, prompter.template)
        self.job_makers = [JobMaker(service, own, self.grammars, options) for own in (prompter, spare)]
        """One for small bodies and one for large ones, each with its own tokenizer."""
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
