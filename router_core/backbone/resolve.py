"""Resolve a model's exact revision, dtype and device without loading weights."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError

from router_core.backbone.config import ModelConfig
from router_core.errors import InputError, Unavailable

Config = TypeVar("Config", bound=ModelConfig)

_LARGE_BYTES = 2**26  # a smaller file can be written twice within one tick of its timestamp


def resolve_model(config: Config) -> Config:
    """Return the config with an exact `revision` and `dtype`, because results depend on both."""
    device, (folder, revision) = choose_device(config.device), _locate(config)
    dtype = _fastest_dtype(device, folder) if config.dtype == "auto" else config.dtype
    return config.model_copy(update={"revision": revision, "dtype": dtype})


def _fastest_dtype(device: torch.device, folder: Path) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        with suppress(ValueError):  # loading the model explains a broken file
            stated = json.loads((folder / "config.json").read_bytes())
            if (stated.get("dtype") or stated.get("torch_dtype")) == "bfloat16":  # so no weight is rounded
                return "bfloat16"
    return "float32"


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    device = torch.device(
        next(kind for kind, count in available.items() if count) if name == "auto" else name
    )
    if (device.index or 0) >= available[device.type]:
        raise InputError(f"This machine has no device {name!r}. Set `device: auto`.")
    return device


def hub_revision(config: ModelConfig) -> str | None:
    """The `revision` to pass when loading. None for a folder, whose revision is only our content hash."""
    return None if Path(config.model).is_dir() else config.revision


def _locate(config: ModelConfig) -> tuple[Path, str]:
    """The folder with the model's `config.json`, and the exact revision."""
    if (folder := Path(config.model)).is_dir():
        return folder, _folder_digest(folder)
    try:
        # The Hub cache stores a file in a folder named after its commit, so this also works offline.
        folder = Path(hf_hub_download(config.model, "config.json", revision=config.revision)).parent
        return folder, folder.name
    except GatedRepoError:
        raise Unavailable(
            f"The model {config.model!r} is gated. Accept its terms on the Hub, then set HF_TOKEN."
        ) from None
    except (OSError, ValueError) as error:
        name = f"{config.model}@{config.revision}" if config.revision else config.model
        raise Unavailable(
            f"The model {name!r} is not a local folder, and the download from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name, the network and, for a private model, HF_TOKEN."
        ) from None


def _folder_digest(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise InputError(f"The folder {str(folder)!r} is not a model: it has no config.json.")
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            stat = path.stat()
            version = stat.st_ino, stat.st_size, stat.st_ctime_ns
            read = _file_digest if stat.st_size >= _LARGE_BYTES else _file_digest.__wrapped__
            digest.update(name.as_posix().encode() + read(path.resolve(), version))
    return f"sha256:{digest.hexdigest()}"


@cache
def _file_digest(path: Path, version: tuple[int, ...]) -> bytes:
    """A run resolves its model several times, and weights are large."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
