"""Write a bundle that equals another, except for what is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import PROFILE, Manifest
from router_core.bundle.profile import Profiles, read_profiles
from router_core.bundle.writing import ExpertFolder, write_bundle


def derive_bundle(
    source: Bundle,
    out: Path,
    experts: Sequence[ExpertFolder] = (),
    files: Mapping[str, Path | bytes] | None = None,
    profiles: Profiles | None = None,
    manifest: Manifest | None = None,
) -> Manifest:
    """Every file that is not given is copied byte for byte. `out` may be the source's own folder.

    Each of `experts` is added, or else replaces the adapter of the expert with its id. That expert keeps its
    name and aliases, and loses its scores unless `profiles` has new ones. `manifest` is the source's, with
    any changes to its routing and its list of experts.
    """
    source.check()
    wanted, replaced = manifest or source.manifest, {expert.id for expert in experts}
    copied = {name: source.folder / name for name in wanted.file_names() if name != PROFILE}
    earlier = {
        expert_id: profile.model_copy(update={"scores": []}) if expert_id in replaced else profile
        for expert_id, profile in read_profiles(source).items()
    }
    return write_bundle(
        out,
        wanted.base,
        wanted.prompting,
        wanted.routing,
        {**copied, **(files or {})},
        experts,
        wanted.experts,
        wanted.trunk,
        {**earlier, **(profiles or {})},
        source.folder,
    )
