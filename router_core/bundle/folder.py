"""Open a bundle's folder and read its files."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from router_core.bundle.hub import download, hub_hint, locate
from router_core.bundle.manifest import BASE, Manifest, read_manifest
from router_core.bundle.replacing import recover
from router_core.errors import InputError


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    unwritten: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """Files that take the place of the folder's, so that a changed router can run before it is published."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read a bundle from a folder or from the Hugging Face Hub, and check each of its files."""
        folder = place if isinstance(place := locate(path), Path) else download(place)
        recover(folder)
        try:
            bundle = cls(folder.absolute(), read_manifest(folder))
        except InputError as error:
            raise InputError(f"{error}{hub_hint(path) if folder is place else ''}") from None
        bundle.check()
        return bundle

    def with_turns(self, turns: int | None) -> Self:
        """The bundle, routing by this many of the user's turns. None leaves it as it was trained."""
        if turns is None:
            return self
        if turns < 1:
            raise InputError(f"turns must be 1 or more, not {turns}.")
        if turns > 1 and self.manifest.prompting.span == "all":
            raise InputError(
                "This bundle pools the whole prompt (`span: all`), so it has no turns to choose."
            )
        routing = self.manifest.routing.model_copy(update={"turns": turns})
        return replace(self, manifest=self.manifest.model_copy(update={"routing": routing}))

    def check(self) -> None:
        for name in self.manifest.file_names():
            self.read(name)

    def read(self, name: str) -> bytes:
        """Read a file and check its hash, because a newer export may have replaced the folder."""
        if name in self.unwritten:
            return self.unwritten[name]
        try:
            content = (self.folder / name).read_bytes()
        except OSError as error:
            raise self.damaged(f"{name} is missing or unreadable ({error.strerror})") from None
        if hashlib.sha256(content).hexdigest() != self.manifest.files.get(name):
            raise self.damaged(f"{name} does not match its recorded hash")
        return content

    def damaged(self, fault: str) -> InputError:
        return InputError(
            f"The bundle {str(self.folder)!r} is damaged, or was replaced while in use: {fault}."
        )

    @property
    def fingerprint(self) -> str:
        """Equal for copies of a bundle, and different once any of its files or settings changes."""
        stated = json.dumps(self.manifest.model_dump(exclude_defaults=True), sort_keys=True)
        return f"fp_{hashlib.sha256(stated.encode()).hexdigest()[:12]}"

    @property
    def single_prefill(self) -> bool:
        """Whether the experts agree up to the routing layer, so that routing fits inside the prefill."""
        routing = self.manifest.routing
        if routing.layer is None:
            return False
        if self.manifest.trunk:
            return all(map(self.continues_prefill, {*routing.clusters} - {*routing.dropped}))
        return all(min(expert.layers) > routing.layer for expert in self.manifest.experts)

    def continues_prefill(self, expert_id: str) -> bool:
        """False for a fallback or an added adapter without the trunk. Its prompts are run a second time."""
        return self.manifest.trunk is None or expert_id in self.manifest.trunk.shared_by

    @property
    def trunk_id(self) -> str | None:
        return self.manifest.trunk.expert if self.manifest.trunk else None

    @property
    def names(self) -> dict[str, str]:
        """The name of each expert and of the base model, by id."""
        return {**{expert.id: expert.name for expert in self.manifest.experts}, BASE: BASE}

    def adapter_folders(self) -> dict[str, Path]:
        return {expert.id: self.folder / "experts" / expert.id for expert in self.manifest.experts}
