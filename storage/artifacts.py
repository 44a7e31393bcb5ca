"""Artifacts are immutable folders, `artifacts/<stage>/<key>/`. The manifest is written last."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from router_core.errors import InputError
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Artifact:
    workspace: Workspace
    stage: str
    key: str

    @property
    def name(self) -> str:
        return f"artifacts/{self.stage}/{self.key}"

    def manifest(self) -> dict[str, Any]:
        return self.workspace.read_json(f"{self.name}/{MANIFEST}")

    def digest(self) -> str:
        """A hash of the artifact's content. In contrast, `key` is a hash of how it is computed."""
        return hashlib.sha256(json.dumps(self.manifest()["files"], sort_keys=True).encode()).hexdigest()

    def exists(self) -> bool:
        """Whether the artifact was finished. Faster than `is_intact`, which reads every byte."""
        return self.workspace.exists(f"{self.name}/{MANIFEST}")

    def is_intact(self, suffix: str = "") -> bool:
        """Whether the folder is complete, and each file ending in `suffix` matches its recorded hash."""
        try:
            files = self.manifest()["files"].items()
            return all(_sha256(self.open(name)) == digest for name, digest in files if name.endswith(suffix))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return False

    def has_expected_sizes(self) -> bool:
        """Check file sizes only, for artifacts too large to hash on every run. Read those with `verified`."""
        try:
            sizes = self.manifest()["sizes"].items()
            return all(
                self.workspace.fs.size(self.workspace.path(f"{self.name}/{n}")) == size for n, size in sizes
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return False

    def own_files(self) -> list[str]:
        """The manifest, and then the files that it lists. Anything else in the folder is the user's."""
        try:
            listed = self.manifest()["files"].keys()
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            listed = ()
        return [MANIFEST, *(name for name in self.workspace.names_in(self.name) if name in listed)]

    def verified(self, name: str) -> bytes:
        content = self.workspace.fs.cat_file(self.workspace.path(f"{self.name}/{name}"))
        if hashlib.sha256(content).hexdigest() != self.manifest()["files"][name]:
            self.workspace.fs.rm_file(self.workspace.path(f"{self.name}/{MANIFEST}"))
            raise InputError(f"{self.name} does not match its recorded hash. Run again to rebuild it.")
        return content

    def open(self, name: str) -> IO[bytes]:
        return self.workspace.fs.open(self.workspace.path(f"{self.name}/{name}"), "rb")

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.open(name) as file:
            return pq.ParquetFile(file).read(columns)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The folder as a local path, for libraries that need one."""
        if self.workspace.is_local:
            yield Path(self.workspace.path(self.name))
            return
        with self.workspace.scratch() as folder:
            for name in self.manifest()["files"]:
                self.workspace.fs.get_file(self.workspace.path(f"{self.name}/{name}"), str(folder / name))
            yield folder

    @contextmanager
    def draft(self, about: dict[str, Any]) -> Iterator[Path]:
        """Yield an empty local folder. If the block succeeds, the files written there become the artifact."""
        with self.workspace.scratch() as folder:
            yield folder
            files = {path.name: _sha256(path.open("rb")) for path in sorted(folder.iterdir())}
            sizes = {name: (folder / name).stat().st_size for name in files}
            for name in self.own_files():
                with suppress(FileNotFoundError):
                    self.workspace.fs.rm_file(self.workspace.path(f"{self.name}/{name}"))
            for name in files:
                self.workspace.install(folder / name, f"{self.name}/{name}")
        self.workspace.write_json(f"{self.name}/{MANIFEST}", {**about, "files": files, "sizes": sizes})


@dataclass(frozen=True)
class CheckpointFile:
    """The training checkpoint of an unfinished artifact: a SHA-256, followed by safetensors."""

    artifact: Artifact
    inputs: str
    """A hash of the inputs' content, so that a checkpoint is not resumed if, say, its cluster has changed."""

    @property
    def _name(self) -> str:
        return f"checkpoints/{self.artifact.key}-{self.inputs}"

    def stamp(self) -> str | None:
        """It changes whenever the file does. None if there is no file."""
        workspace = self.artifact.workspace
        return workspace.fs.ukey(workspace.path(self._name)) if workspace.exists(self._name) else None

    def read(self) -> bytes | None:
        workspace = self.artifact.workspace
        if not workspace.exists(self._name):
            return None
        stored = workspace.fs.cat_file(workspace.path(self._name))
        if hashlib.sha256(content := stored[32:]).digest() == stored[:32]:
            return content
        logger.warning("%s is damaged, so its training starts over.", self._name)
        return None

    def write(self, content: bytes) -> None:
        self.artifact.workspace.write_bytes(self._name, hashlib.sha256(content).digest() + content)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.artifact.workspace.fs.rm_file(self.artifact.workspace.path(self._name))


def _sha256(file: Any) -> str:
    with file:
        return hashlib.file_digest(file, "sha256").hexdigest()
