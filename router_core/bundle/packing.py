"""Write a bundle."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import pin
from router_core.bundle.manifest import (
    AUTO,
    BASE,
    FORMAT_VERSION,
    MANIFEST,
    Expert,
    Manifest,
    Prompting,
    Routing,
    read_manifest,
)
from router_core.errors import InputError
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, file_digest


@dataclass(frozen=True)
class ExpertFolder:
    id: str
    title: str
    """Any text; it becomes a name that is safe in a URL, a header or a metric."""
    adapter: Path
    examples: Sequence[str] = ()


def check_destination(out: Path) -> None:
    """A bundle goes into a new or empty folder, or replaces a bundle that holds nothing else."""
    place = out.resolve()
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"{str(out)!r} is the working folder, holds it or is a mount point, so a bundle cannot take "
            "its place. Name a folder inside it with --out."
        )
    above = next(parent for parent in place.parents if os.path.exists(parent))  # noqa: PTH110 (never raises)
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise InputError(f"{str(above)!r} is no folder that can be written to. Choose another --out.")
    if not out.exists():
        return
    own = set()
    with suppress(InputError):
        own = {MANIFEST, *read_manifest(out).file_names()}
    foreign = {path.relative_to(out).as_posix() for path in out.rglob("*") if not path.is_dir()} - own
    if foreign or not out.is_dir():
        raise InputError(
            f"{str(out)!r} holds more than a bundle ({min(foreign, default='it is a file')}). "
            "Choose a new folder for --out."
        )


def write_bundle(
    out: Path,
    backbone: BackboneConfig,
    routing: Routing,
    files: dict[str, Path],
    experts: Sequence[ExpertFolder],
) -> Manifest:
    """`files` has the router's own, by their name in the bundle."""
    prompting = Prompting(
        template=Prompter(backbone, read_architecture(backbone)).template,
        **backbone.model_dump(include={"span", "max_tokens", "max_answer_tokens"}),
    )
    return _install(out, files, [], experts, base=pin(backbone), prompting=prompting, routing=routing)


def write_extended(out: Path, bundle: Bundle, files: dict[str, Path], expert: ExpertFolder) -> Manifest:
    """The bundle with one more expert, and with `files` in place of its own."""
    old = bundle.manifest
    bundle.check()
    kept = {name: bundle.folder / name for name in old.file_names()}
    routing = old.routing.model_copy(update={"added": [*old.routing.added, expert.id]})
    return _install(
        out, kept | files, old.experts, [expert], base=old.base, prompting=old.prompting, routing=routing
    )


def _install(
    out: Path, files: dict[str, Path], kept: list[Expert], experts: Sequence[ExpertFolder], **sections: Any
) -> Manifest:
    """Assemble the bundle beside `out` and move it in."""
    check_destination(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    files = files | {f"experts/{e.id}/{name}": e.adapter / name for e in experts for name in ADAPTER_FILES}
    taken = {AUTO, BASE, *(e.id for e in experts), *(label for e in kept for label in (e.id, e.name))}
    names = _names((expert.title for expert in experts), taken)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        experts=[*kept, *(_describe(expert, name) for expert, name in zip(experts, names, strict=True))],
        files={name: file_digest(path) for name, path in files.items()},
        **sections,
    )
    with TemporaryDirectory(dir=out.parent, prefix=".bundle-") as scratch:
        draft = Path(scratch) / "new"
        for name, path in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        old = out.rename(Path(scratch) / "old") if out.exists() else None
        try:
            draft.rename(out)
        finally:
            if old and not out.exists():
                old.rename(out)
    return manifest


def _describe(expert: ExpertFolder, name: str) -> Expert:
    config = json.loads((expert.adapter / ADAPTER_CONFIG).read_bytes())
    return Expert(
        id=expert.id,
        name=name,
        rank=config["r"],
        layers=config["layers_to_transform"],
        examples=[*expert.examples],
    )


def _names(titles: Iterable[str], taken: set[str]) -> list[str]:
    names: list[str] = []
    for title in titles:
        stem = "-".join(re.findall(r"\w+", title.casefold()))[:40].strip("-") or "expert"
        name, number = stem, 1
        while name in taken or name in names:
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names
