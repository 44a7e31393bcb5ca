"""Renaming, merging and dropping experts, as changes to the manifest. `editing.py` merges the adapters."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from router_core.bundle.manifest import AUTO, BASE, Expert, Manifest
from router_core.bundle.naming import MAX_NAME, is_name, name_from
from router_core.errors import InputError, suggest


@dataclass(frozen=True)
class Edits:
    """Edits that fit a bundle and each other. Experts are given by id."""

    before: Manifest
    names: dict[str, str]
    merges: list[list[str]]
    """The first expert of each group takes in the others."""
    drops: list[str]

    @classmethod
    def parse(
        cls, manifest: Manifest, renames: Sequence[str], merges: Sequence[str], drops: Sequence[str]
    ) -> Self:
        """From `OLD=NEW`, `A,B` and `A`. Each names an expert as it is called before any of the edits."""
        if not (renames or merges or drops):
            raise InputError("There is nothing to edit. Give --rename OLD=NEW, --merge A,B or --drop A.")
        names: dict[str, str] = {}
        for text in renames:
            old, _, new = (part.strip() for part in text.partition("="))
            if not old or not new:
                raise InputError(f"--rename takes OLD=NEW, not {text!r}.")
            if (expert_id := _find(manifest, old)) in names:
                raise InputError(f"The expert {old!r} is renamed twice. Give it one name.")
            names[expert_id] = unicodedata.normalize("NFC", new)
        groups = []
        for text in merges:
            groups.append([_find(manifest, label.strip()) for label in text.split(",") if label.strip()])
            if len({*groups[-1]}) < 2:
                raise InputError(f"--merge takes two or more different experts, as in A,B, not {text!r}.")
        edits = cls(manifest, names, groups, [*dict.fromkeys(_find(manifest, label) for label in drops)])
        edits._check_experts()
        edits._check_names()
        return edits

    @property
    def after(self) -> Manifest:
        """Its adapters and hashes are still those from before."""
        routing, trunk = self.before.routing, self.before.trunk
        heir = {expert_id: group[0] for group in self.merges for expert_id in group[1:]}
        fallback = heir.get(routing.fallback, routing.fallback)
        changes = {
            "clusters": [heir.get(expert_id, expert_id) for expert_id in routing.clusters],
            "added": [heir.get(expert_id, expert_id) for expert_id in routing.added],
            "fallback": (trunk.expert if trunk else BASE) if fallback in self.drops else fallback,
            "dropped": [*routing.dropped, *(label for i in self.drops for label in self.expert(i).labels)],
        }
        experts = [self._edited(e) for e in self.before.experts if e.id not in (*heir, *self.drops)]
        return self.before.model_copy(
            update={"routing": routing.model_copy(update=changes), "experts": experts}
        )

    def expert(self, expert_id: str) -> Expert:
        return next(expert for expert in self.before.experts if expert.id == expert_id)

    def _group(self, expert_id: str) -> list[Expert]:
        return [self.expert(i) for i in next((g for g in self.merges if g[0] == expert_id), [expert_id])]

    def _edited(self, expert: Expert) -> Expert:
        group, name = self._group(expert.id), self.names.get(expert.id, expert.name)
        aliases = [label for own in group for label in own.labels if label not in (expert.id, name)]
        examples = [example for own in group for example in own.examples]
        return expert.model_copy(update={"name": name, "aliases": aliases, "examples": examples})

    def _check_experts(self) -> None:
        routing, trunk = self.before.routing, self.before.trunk
        merged = [expert_id for group in self.merges for expert_id in group]
        routed = {*routing.clusters, *routing.added} - {*routing.dropped}
        for expert_id in (*merged, *self.drops):
            name = self.expert(expert_id).name
            if trunk and expert_id == trunk.expert:
                raise InputError(
                    f"{name!r} is the trunk, which every prompt is routed with. It can only be renamed."
                )
            if merged.count(expert_id) > 1:
                raise InputError(f"{name!r} is merged twice. To merge three experts, write --merge A,B,C.")
            if expert_id in self.drops and (expert_id in merged or expert_id in self.names):
                raise InputError(f"{name!r} is dropped, so it cannot also be merged or renamed.")
        if routed <= {*self.drops}:
            raise InputError("That would drop the last expert that prompts are routed to. Keep at least one.")
        for group in self.merges:
            first, *others = (self.expert(expert_id).name for expert_id in group)
            if any(expert_id in self.names for expert_id in group[1:]):
                raise InputError(f"A merged expert takes its name from the first. Rename {first!r} instead.")
            if trunk and len({expert_id in trunk.shared_by for expert_id in group}) > 1:
                raise InputError(
                    f"Of {', '.join([first, *others])}, only some have the trunk's lower blocks, and a merge "
                    "would change those. Merge experts of one kind."
                )

    def _check_names(self) -> None:
        for expert_id, name in self.names.items():
            if name == self.expert(expert_id).name:
                raise InputError(f"The expert {name!r} already has that name.")
            if not is_name(name):
                hint = f" Try {name_from(name)!r}." if name_from(name) else ""
                raise InputError(
                    f"{name!r} cannot be a name. Use up to {MAX_NAME} letters and digits, with - _ or . "
                    f"between them.{hint}"
                )
            if name in (AUTO, BASE):
                raise InputError(f"The name {name!r} is reserved. Choose another.")
            own = {label for expert in self._group(expert_id) for label in expert.labels}
            if name in {*self.before.labels} - own or [*self.names.values()].count(name) > 1:
                raise InputError(
                    f"The name {name!r} is taken. Ids and old names keep working, so they are not reused."
                )


def _find(manifest: Manifest, label: str) -> str:
    if label in manifest.routing.dropped:
        raise InputError(f"The expert {label!r} has already been dropped.")
    if label in (AUTO, BASE):
        raise InputError(f"{label!r} is not one of the bundle's experts, so it cannot be edited.")
    if (expert_id := manifest.resolve(label)) is None:
        raise InputError(
            f"There is no expert {label!r}. {suggest(label, [e.name for e in manifest.experts])}"
        )
    return expert_id
