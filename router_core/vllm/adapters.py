"""Give a stock vLLM the adapters of one bundle after another.

vLLM keeps only some adapters in memory, and reads the others from their folder again when a request needs
them. A bundle's own folder may hold other weights by then, or be gone. So vLLM gets copies.
"""

import asyncio
import fcntl
import logging
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from router_core.bundle.folder import Bundle
from router_core.errors import EngineError
from router_core.experts.files import ADAPTER_FILES
from router_core.vllm.client import VllmClient, adapter_name

logger = logging.getLogger(__name__)


class WatchedAdapter:
    """An adapter that vLLM knows by this `name`, and may read again from a folder that is not ours."""

    def __init__(self, expert: str, folder: Path, name: str) -> None:
        self._expert, self._folder, self._name = expert, folder, name
        self._checked: list[tuple[int, int]] = []

    def check(self) -> None:
        """Raise if other weights would answer under its name. If the files are gone, vLLM says so itself."""
        with suppress(OSError):
            found = [(self._folder / name).stat() for name in ADAPTER_FILES]
            stamps = [(file.st_ino, file.st_ctime_ns) for file in found]
            if stamps != self._checked and adapter_name(self._expert, self._folder) != self._name:
                raise EngineError(f"vLLM reads {self._folder}, which was replaced. Send SIGHUP to reload.")
            self._checked = stamps


class AdapterCopies:
    """Each copy is a folder with the adapter's name in vLLM. Bundles share the adapters that are equal."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, asyncio.Lock()
        self._users: Counter[str] = Counter()
        self._ours: set[str] = set()  # the names under which vLLM knows a copy

    def write(self, bundle: Bundle) -> dict[str, Path]:
        """The copy of each expert's adapter, by id."""
        copies = {}
        for expert in bundle.manifest.experts:
            (draft := self._folder / "draft").mkdir(exist_ok=True)
            for name in ADAPTER_FILES:
                (draft / name).write_bytes(bundle.read(f"experts/{expert.id}/{name}"))
            copies[expert.id] = copy = self._folder / adapter_name(expert.id, draft)
            if not copy.exists():
                draft.rename(copy)
        return copies

    @asynccontextmanager
    async def of(self, bundle: Bundle, client: VllmClient) -> AsyncIterator[dict[str, Path]]:
        """Afterwards, vLLM forgets those that no other bundle uses.

        Their files stay until the next bundle comes, because vLLM may still be aborting a request.
        """
        async with self._lock:
            copies = await asyncio.to_thread(self.write, bundle)
            names = Counter(copy.name for copy in copies.values())
            for unused in [copy for copy in self._folder.iterdir() if copy.name not in self._users + names]:
                await asyncio.to_thread(shutil.rmtree, unused)
            self._users += names
        try:
            yield copies
        finally:
            async with self._lock:
                self._users -= names
                for name in self._ours - self._users.keys():
                    self._ours.remove(name)
                    with suppress(EngineError):  # vLLM has stopped or restarted
                        await client.unload_adapter(name)

    async def load(
        self, bundle: Bundle, copies: Mapping[str, Path], client: VllmClient
    ) -> dict[str, WatchedAdapter]:
        """Load those that vLLM lacks. If it cannot read the copies, it gets the bundle's own folders.

        Returns the adapters that vLLM reads from the bundle, by id.
        """
        own = {expert: folder.resolve() for expert, folder in bundle.adapter_folders().items()}
        async with self._lock:
            known = {model["id"]: model.get("root") or "" for model in await client.models()}
            self._ours |= {copy.name for copy in copies.values() if known.get(copy.name) == str(copy)}
            for expert, copy in copies.items():
                if copy.name in known:
                    continue
                try:
                    await client.load_adapter(copy.name, copy)
                    self._ours.add(copy.name)
                except EngineError:
                    await asyncio.to_thread(bundle.check)
                    await client.load_adapter(copy.name, own[expert])
                    known[copy.name] = str(own[expert])
        roots = {expert: Path(known.get(copy.name, copy)) for expert, copy in copies.items()}
        watched = {
            expert: WatchedAdapter(expert, root, copies[expert].name)
            for expert, root in roots.items()
            if root.resolve() == own[expert]
        }
        if watched:
            logger.warning(
                "vLLM reads the adapters from %s. If you replace that folder, requests fail until SIGHUP. To "
                "avoid that, serve a link to it, or let vLLM load adapters from TMPDIR.",
                bundle.folder.resolve(),
            )
        return watched


@contextmanager
def adapter_copies() -> Iterator[AdapterCopies]:
    with TemporaryDirectory(prefix="funnel-router-", ignore_cleanup_errors=True) as folder:
        handle = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_SH)  # or systemd-tmpfiles would delete old copies
            yield AdapterCopies(Path(folder))
        finally:
            os.close(handle)
