"""Adapters in a workspace. An artifact is a whole PEFT folder, or names a base and holds only what differs.

A branch shares its lower blocks with the trunk.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load, save, save_file

from router_core.errors import InputError
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, block_of
from storage.artifacts import Artifact

_BASE, _OWN_WEIGHTS = "base.json", "upper_blocks.safetensors"


def drop_lower_blocks(draft: Path, trunk: Artifact, first_block: int) -> None:
    """`draft` holds a whole adapter that equals the trunk below `first_block`."""
    weights = load((draft / ADAPTER_WEIGHTS).read_bytes())
    save_file({name: w for name, w in weights.items() if block_of(name) >= first_block}, draft / _OWN_WEIGHTS)
    (draft / ADAPTER_WEIGHTS).unlink()
    # With the trunk's digest, the draft's own digest changes whenever the whole adapter does.
    (draft / _BASE).write_text(json.dumps({"stage": trunk.stage, "key": trunk.key, "digest": trunk.digest()}))


def write_whole(adapter: Artifact, folder: Path) -> None:
    """Write the adapter into `folder` as PEFT saves it."""
    base = _base_of(adapter)
    if base is None:
        for name in ADAPTER_FILES:
            (folder / name).write_bytes(adapter.verified(name))
    else:
        (folder / ADAPTER_CONFIG).write_bytes(adapter.verified(ADAPTER_CONFIG))
        weights = load(base.verified(ADAPTER_WEIGHTS)) | load(adapter.verified(_OWN_WEIGHTS))
        (folder / ADAPTER_WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))


@contextmanager
def adapter_folder(adapter: Artifact) -> Iterator[Path]:
    """The adapter as a local PEFT folder, to be read only."""
    if _OWN_WEIGHTS in adapter.manifest()["files"]:
        with adapter.workspace.scratch() as folder:
            write_whole(adapter, folder)
            yield folder
    else:
        with adapter.on_disk() as folder:
            yield folder


def _base_of(adapter: Artifact) -> Artifact | None:
    if _BASE not in adapter.manifest()["files"]:
        return None
    named = json.loads(adapter.verified(_BASE))
    base = Artifact(adapter.workspace, named["stage"], named["key"])
    if not base.exists() or base.digest() != named["digest"]:
        raise InputError(
            f"{adapter.name} needs {base.name}, which has been deleted or rebuilt. Run the study again."
        )
    return base
