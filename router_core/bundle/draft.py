"""A bundle that is not written yet. Every command that makes or changes a bundle gives one to `publish`."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from router_core.bundle.card import card_body, front_matter
from router_core.bundle.card_file import write_card
from router_core.bundle.confidence import Calibration
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.bundle.local_models import is_local, without_path
from router_core.bundle.manifest import (
    AUTO,
    BASE,
    CONFIDENCE,
    FORMAT_VERSION,
    HEAD,
    LEDGER,
    MANIFEST,
    PROFILE,
    Expert,
    Manifest,
    PinnedModel,
    Prompting,
    Routing,
    Trunk,
)
from router_core.bundle.naming import unique_names
from router_core.bundle.profile import Profiles, profile_file, read_profiles
from router_core.experts.files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, block_of, file_digest


@dataclass(frozen=True)
class DraftExpert:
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


@dataclass(frozen=True)
class Draft:
    base: PinnedModel
    prompting: Prompting
    routing: Routing
    trunk: Trunk | None
    files: Mapping[str, bytes]
    """The router's files and the ledger, by their name in the bundle."""
    experts: Sequence[DraftExpert]
    profiles: Profiles = field(default_factory=dict)
    source: Bundle | None = None
    """The bundle that it is derived from. Any file that the draft lacks is copied from there."""
    kept: Sequence[Expert] = ()
    """The source's experts that stay, under their new names."""

    @classmethod
    def derived_from(
        cls,
        source: Bundle,
        experts: Sequence[DraftExpert] = (),
        files: Mapping[str, bytes] | None = None,
        profiles: Profiles | None = None,
        manifest: Manifest | None = None,
    ) -> Self:
        """A draft that equals `source`, except for what is given.

        Each of `experts` is added, or else replaces the adapter of the expert with its id. That expert keeps
        its name and aliases, and loses its scores and its calibration unless new ones are given. `manifest`
        is the source's, with any changes to its routing and its list of experts.
        """
        wanted, replaced = manifest or source.manifest, {expert.id for expert in experts}
        earlier = {
            expert_id: profile.model_copy(update={"scores": []}) if expert_id in replaced else profile
            for expert_id, profile in read_profiles(source).items()
        }
        files = dict(files or {})
        if CONFIDENCE not in files and (calibration := Calibration.read(source)):
            unchanged = [expert_id for expert_id in calibration.experts if expert_id not in replaced]
            files |= calibration.model_copy(update={"experts": unchanged}).to_file()
        return cls(
            base=wanted.base,
            prompting=wanted.prompting,
            routing=wanted.routing,
            trunk=wanted.trunk,
            files=files,
            experts=experts,
            profiles={**earlier, **(profiles or {})},
            source=source,
            kept=wanted.experts,
        )

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        return replace(self, files={**self.files, **files})

    def with_answer_limit(self, tokens: int) -> Self:
        return replace(self, prompting=self.prompting.model_copy(update={"max_answer_tokens": tokens}))

    def write(self, folder: Path, replaced: Path) -> Manifest:
        """Fill an empty folder. A user's text in the card of the `replaced` bundle is kept."""
        self._write_files(folder)
        experts = self._describe_experts(folder)
        profiles = {expert.id: self.profiles[expert.id] for expert in experts if expert.id in self.profiles}
        if profiles:
            (folder / PROFILE).write_bytes(profile_file(profiles))
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        encoder = self.routing.encoder
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            base=without_path(self.base),
            prompting=self.prompting,
            routing=self.routing.model_copy(update={"encoder": encoder and without_path(encoder)}),
            trunk=self.trunk and _with_sharers(self.trunk, experts, folder, self.routing.layer),
            experts=experts,
            files={path.relative_to(folder).as_posix(): file_digest(path) for path in files},
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        earlier = [replaced, self.source.folder] if self.source else [replaced]
        has_limit = bool(load_file(folder / HEAD)["threshold"].isfinite())  # it needs enough validation rows
        write_card(
            folder, front_matter(manifest, profiles), card_body(manifest, profiles, has_limit), earlier
        )
        return manifest

    def _write_files(self, folder: Path) -> None:
        if self.source:
            staying = self.source.manifest.model_copy(update={"experts": self.kept})
            for name in {*staying.file_names()} - {PROFILE}:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(self.source.read(name))
            if LEDGER not in self.files and (ledger := Ledger.read(self.source)):
                (folder / LEDGER).write_bytes(ledger.to_file()[LEDGER])  # an older one has answers' hashes
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        for expert in self.experts:
            expert.write(folder / "experts" / expert.id)
        for path in folder.glob(f"experts/*/{ADAPTER_CONFIG}"):
            _name_base(path, None if is_local(self.base) else self.base.model)

    def _describe_experts(self, folder: Path) -> list[Expert]:
        """The manifest's entries. A new expert gets a name that no other has or had."""
        entries = {expert.id: expert.model_dump() for expert in self.kept}
        new = [expert for expert in self.experts if expert.id not in entries]
        taken = {AUTO, BASE, *self.routing.dropped, *(expert.id for expert in new)}
        taken.update(label for expert in self.kept for label in expert.labels)
        for expert, name in zip(new, unique_names((expert.title for expert in new), taken), strict=True):
            entries[expert.id] = {"id": expert.id, "name": name}
        for expert in self.experts:
            config = json.loads((folder / "experts" / expert.id / ADAPTER_CONFIG).read_bytes())
            entries[expert.id] |= {"rank": config["r"], "layers": config["layers_to_transform"]}
            if expert.examples:
                entries[expert.id]["examples"] = [*expert.examples]
        return [Expert.parse(entry) for entry in entries.values()]


def _name_base(path: Path, model: str | None) -> None:
    """PEFT records the name that the model was loaded by, which may be a local path."""
    config = json.loads(path.read_bytes())
    if config.get("base_model_name_or_path") != model:
        config["base_model_name_or_path"] = model
        path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _with_sharers(trunk: Trunk, experts: Sequence[Expert], folder: Path, layer: int | None) -> Trunk:
    """Which experts have the trunk's lower blocks. The weights are compared, wherever an adapter is from."""
    if layer is None:
        return trunk
    wanted = _weights_up_to(layer, folder / "experts" / trunk.expert)

    def shares(expert: Expert) -> bool:
        own = _weights_up_to(layer, folder / "experts" / expert.id)
        return own.keys() == wanted.keys() and all(torch.equal(own[name], wanted[name]) for name in own)

    return trunk.model_copy(update={"shared_by": [expert.id for expert in experts if shares(expert)]})


def _weights_up_to(layer: int, adapter: Path) -> dict[str, Tensor]:
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    scale = config["lora_alpha"] / config["r"]
    return {
        name: weight * scale if ".lora_B." in name else weight
        for name, weight in load_file(adapter / ADAPTER_WEIGHTS).items()
        if block_of(name) <= layer
    }
