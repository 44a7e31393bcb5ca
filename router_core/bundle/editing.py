"""Write a bundle with renamed, merged or dropped experts. The router's files stay as they are."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from router_core.bundle.deriving import derive_bundle
from router_core.bundle.edits import Edits
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import Manifest
from router_core.bundle.merging import merge_adapters
from router_core.bundle.profile import ExpertProfile, read_profiles
from router_core.bundle.writing import ExpertFolder


def edit_bundle(bundle: Bundle, out: Path, edits: Edits) -> Manifest:
    folders, known = bundle.adapter_folders(), read_profiles(bundle)
    experts, profiles = [], {}
    for group in edits.merges:
        sizes, parts = [1] * len(group), [known[expert_id] for expert_id in group if expert_id in known]
        if len(parts) == len(group):
            sizes = [max(part.rows, 1) for part in parts]
        if parts:
            profiles[group[0]] = _joined(parts)
        write = partial(merge_adapters, [folders[expert_id] for expert_id in group], sizes)
        experts.append(ExpertFolder(group[0], "", write))
    return derive_bundle(bundle, out, experts, profiles=profiles, manifest=edits.after)


def _joined(parts: Sequence[ExpertProfile]) -> ExpertProfile:
    """It has no scores, because nobody has tested the merged adapter."""

    def summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
        return dict(sum(map(Counter, counts), Counter[str]()).most_common())

    def in_turn(lists: list[list[str]]) -> list[str]:
        return [*dict.fromkeys(filter(None, chain(*zip_longest(*lists))))][: max(map(len, lists))]

    return ExpertProfile(
        rows=sum(part.rows for part in parts),
        languages=summed(part.languages for part in parts),
        topics=summed(part.topics for part in parts),
        endpoints=summed(part.endpoints for part in parts),
        tags=summed(part.tags for part in parts),
        words=in_turn([part.words for part in parts]),
        typical=in_turn([part.typical for part in parts]),
    )
