"""The files of a PEFT adapter folder, and their hashes."""

import hashlib
import re
from pathlib import Path

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def block_of(name: str) -> int:
    """The number of the block in the name of a module or a weight."""
    return int(re.findall(r"\.(\d+)\.", name)[0])


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def adapter_digest(folder: Path) -> str:
    return hashlib.sha256("".join(file_digest(folder / name) for name in ADAPTER_FILES).encode()).hexdigest()
