"""Write a bundle. Every command that makes or changes one ends in `write_bundle`."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from router_core.bundle.card import card_body, front_matter
from router_core.bundle.card_file import UNCHECKED_FILES, write_card
from router_core.bundle.manifest import (
    AUTO,
    BASE,
    HEAD,
    MANIFEST,
    NGRAMS,
    PROFILE,
    PROJECTION,
    Expert,
    Manifest,
    PinnedModel,
    Prompting,
    Routing,
    Trunk,
    read_manifest,
)
from router_core.bundle.naming import unique_names
from router_core.bundle.profile import Profiles, profile_file
from router_core.bundle.replacing import replacing
from router_core.bundle.trunk import with_sharers
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.errors import InputError
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, file_digest
from router_core.output_files import writing_to
from router_core.partition.head import NEAREST_WEIGHT

# By format version: the keys that its readers would refuse.
_NO_ALIASES = {"__all__": {"aliases"}}
_LATER_KEYS: dict[int, dict[str, Any]] = {
    1: {
        "base": {"quantization"},
        "trunk": True,
        "prompting": {"chat_format", "thinking"},
        "routing": {"turns": True, "trained_on_chats": True, "encoder": {"quantization"}, "dropped": True},
        "experts": _NO_ALIASES,
    },
    2: {
        "base": {"quantization"},
        "routing": {"encoder": {"quantization"}, "dropped": True},
        "experts": _NO_ALIASES,
    },
    3: {"routing": {"dropped"}, "experts": _NO_ALIASES},
}


@dataclass(frozen=True)
class ExpertFolder:
    id: str
    title: str
    """Any text; it becomes a name that is safe in a URL, a shell or a metric's label."""
    adapter: Path | Callable[[Path], None]
    """A PEFT folder, or a function that writes one into the folder that it is given."""
    examples: Sequence[str] = ()

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(self.adapter, Path):
            for name in ADAPTER_FILES:
                shutil.copyfile(self.adapter / name, folder / name)
        else:
            self.adapter(folder)


def check_destination(out: Path) -> None:
    """A bundle goes into a new or empty folder, or replaces a bundle that holds nothing else."""
    place = out.resolve()
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise InputError(
            f"{str(out)!r} is the working folder, a folder above it or a mount point, so a bundle cannot "
            "replace it. Name a folder inside it with --out."
        )
    above = next(parent for parent in place.parents if os.path.exists(parent))  # noqa: PTH110 (never raises)
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise InputError(f"{str(above)!r} is not a folder that can be written to. Choose another --out.")
    if not out.exists():
        return
    own = set()
    with suppress(InputError):
        own = {MANIFEST, *UNCHECKED_FILES, *read_manifest(out).file_names()}
    foreign = {path.relative_to(out).as_posix() for path in out.rglob("*") if not path.is_dir()} - own
    if foreign or not out.is_dir():
        raise InputError(
            f"{str(out)!r} holds more than a bundle ({min(foreign, default='it is a file')}). "
            "Choose a new folder for --out."
        )


def write_bundle(
    out: Path,
    base: PinnedModel,
    prompting: Prompting,
    routing: Routing,
    files: Mapping[str, Path | bytes],
    experts: Sequence[ExpertFolder],
    kept: Sequence[Expert] = (),
    trunk: Trunk | None = None,
    profiles: Profiles | None = None,
    source: Path | None = None,
) -> Manifest:
    """Write the bundle beside `out`, and then move it into place.

    `files` has the router's files by their name in the bundle. It also has the files of the `kept`
    experts, which come from the bundle in `source` and keep their names. `derive_bundle` fills these in.
    """
    check_destination(out)
    adapters = [f"experts/{expert.id}/{name}" for expert in experts for name in ADAPTER_FILES]
    described = {expert.id: expert for expert in kept}
    taken = {AUTO, BASE, *routing.dropped, *(e.id for e in experts), *(x for e in kept for x in e.labels)}
    new = [expert for expert in experts if expert.id not in described]
    names = dict(zip((e.id for e in new), unique_names((e.title for e in new), taken), strict=True))
    if known := {i: profiles[i] for i in (*described, *names) if profiles and i in profiles}:
        files = {**files, PROFILE: profile_file(known)}
    with writing_to(out), replacing(out) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (draft / name).write_bytes(content)
            else:
                shutil.copyfile(content, draft / name)
        for expert in experts:
            expert.write(draft / "experts" / expert.id)
            described[expert.id] = _describe(expert, described.get(expert.id) or names[expert.id], draft)
        if trunk:
            folders = {expert_id: draft / "experts" / expert_id for expert_id in described}
            trunk = with_sharers(trunk, folders, routing.layer)
        own_rule = routing.trained_on_chats or (routing.turns != DEFAULT_TURNS and prompting.span == "user")
        newer = trunk or own_rule or prompting.chat_format != "plain" or _has_newer_router(draft)
        edited = routing.dropped or any(expert.aliases for expert in kept)
        version = 4 if edited else 3 if base.quantization != "none" else 2 if newer else 1
        manifest = Manifest(
            format_version=version,
            base=base,
            prompting=prompting,
            routing=routing,
            trunk=trunk,
            experts=[*described.values()],
            files={name: file_digest(draft / name) for name in (*files, *adapters)},
        )
        text = manifest.model_dump_json(indent=2, exclude=_LATER_KEYS.get(version))
        (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")
        earlier = [out, source] if source else [out]
        write_card(draft, front_matter(manifest, known), card_body(manifest, known), earlier)
    return manifest


def _describe(expert: ExpertFolder, known_as: Expert | str, bundle: Path) -> Expert:
    """`known_as` is a new expert's name, or the expert whose adapter this one replaces."""
    config = json.loads((bundle / "experts" / expert.id / ADAPTER_CONFIG).read_bytes())
    values = {"name": known_as} if isinstance(known_as, str) else known_as.model_dump()
    values |= {"id": expert.id, "rank": config["r"], "layers": config["layers_to_transform"]}
    return Expert.parse(values | ({"examples": [*expert.examples]} if expert.examples else {}))


def _has_newer_router(folder: Path) -> bool:
    """Whether a reader of format version 1 would route wrongly."""
    has_new_file = any((folder / name).exists() for name in (PROJECTION, NGRAMS))
    return has_new_file or NEAREST_WEIGHT in load_file(folder / HEAD)
