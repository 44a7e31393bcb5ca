"""The training checkpoint of an unfinished artifact. The file is a SHA-256, followed by safetensors."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass

from storage.artifacts import Artifact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointFile:
    artifact: Artifact
    inputs: str
    """A hash of the inputs' content, so that a checkpoint is not resumed if, say, its cluster has changed."""

    @property
    def _name(self) -> str:
        return f"checkpoints/{self.artifact.key}-{self.inputs}"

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
