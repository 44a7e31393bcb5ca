"""Bundles on the Hugging Face Hub, named `OWNER/NAME` or `OWNER/NAME@REVISION`."""

import os
import re
from pathlib import Path

from router_core.bundle.card_file import UNCHECKED_FILES
from router_core.bundle.manifest import MANIFEST
from router_core.errors import Unavailable

_SCHEME = "hf://"
_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@\S+)?", re.ASCII)


def locate(path: str | os.PathLike[str]) -> Path | str:
    """A local folder, or else `hf://` and an id. Locating either of them again changes nothing.

    As with data sets, `OWNER/NAME` is local if `OWNER` exists here. A `Path` is always local.
    """
    if not isinstance(path, str):
        return Path(path)
    if path.startswith(_SCHEME):
        return path
    id = _ID.fullmatch(path)
    return _SCHEME + path if id and not os.path.lexists(id["owner"]) else Path(path)


def locate_source(path: str, out: str, unattended: bool = False) -> Path | str:
    """For the bundle that a command builds on. A folder that is missing must not fetch a stranger's bundle.

    So it is local if the command writes to it, or runs `unattended`. `hf://` still names the Hub.
    """
    is_local = not path.startswith(_SCHEME) and (unattended or Path(path) == Path(out))
    return Path(path) if is_local else locate(path)


def hub_hint(path: str | os.PathLike[str]) -> str:
    """For a local path that does not exist, and that may have been meant as an id."""
    if not isinstance(path, str) or not (id := _ID.fullmatch(path)) or os.path.lexists(path):
        return ""
    return (
        f" It was read as a local path, because {id['owner']!r} exists here. For a bundle on the Hugging "
        f"Face Hub, write {_SCHEME}{path}."
    )


def download(location: str) -> Path:
    """The folder in the Hub's cache. If the Hub cannot be reached, it is the one from the last time."""
    from huggingface_hub import snapshot_download

    name = location.removeprefix(_SCHEME)
    repository, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=["*.json", "*.safetensors", *UNCHECKED_FILES],
            ignore_patterns=["model*", "consolidated*"],  # for a base model's id, given by mistake
        )
    except Exception as error:  # the library also passes on those of its HTTP client
        raise Unavailable(
            f"The bundle {name!r} is not a local folder, and the download from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the path or the id, the network and, for a private bundle, "
            "HF_TOKEN."
        ) from None
    if not (Path(folder) / MANIFEST).is_file():
        raise Unavailable(f"{name!r} on the Hugging Face Hub is not a bundle: it has no {MANIFEST}.")
    return Path(folder)
