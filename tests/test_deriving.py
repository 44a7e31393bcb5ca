"""A bundle that is made from another keeps all that it is not told to change."""

import pytest

from router_core.bundle.confidence import Calibration
from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import LEDGER, Manifest
from router_core.bundle.profile import ExpertProfile, ExpertScore, read_profiles
from router_core.bundle.publishing import publish
from router_core.errors import InputError


def with_aliases(manifest, *aliases):
    first = manifest.experts[0].model_copy(update={"name": "Exact.Name", "aliases": [*aliases]})
    return manifest.model_copy(update={"experts": [first, *manifest.experts[1:]]})


def derive_bundle(source, out, *changes, **named):
    return publish(Draft.derived_from(source, *changes, **named), out).manifest


def test_a_copy_is_the_same_bundle(shared, tmp_path):
    source = Bundle.open(shared / "bundle")
    derive_bundle(source, tmp_path)
    assert Bundle.open(tmp_path).fingerprint == source.fingerprint


def test_a_replaced_adapter_keeps_its_names_and_the_other_files(shared, tmp_path):
    source = Bundle.open(shared / "bundle")
    profile = ExpertProfile(rows=5, scores=[ExpertScore(scorer="exact", n=3, score=1.0)])
    profiles, named = {"c0": profile, "c1": profile}, with_aliases(source.manifest, "old")
    before = derive_bundle(source, tmp_path, profiles=profiles, manifest=named)
    other = DraftExpert("c0", "unused", source.adapter_folders()["c1"])
    after = derive_bundle(Bundle.open(tmp_path), tmp_path, [other])

    assert (after.format_version, after.experts) == (5, named.experts)
    changed = {name for name, _ in after.files.items() ^ before.files.items()}
    assert changed - {"experts/c0/adapter_config.json"} == {
        "experts/c0/adapter_model.safetensors",
        "profile.json",
        "confidence.json",
    }
    assert {*Calibration.read(source).experts} - {*Calibration.read(Bundle.open(tmp_path)).experts} == {"c0"}
    assert (tmp_path / LEDGER).read_bytes() == source.read(LEDGER)
    kept = read_profiles(Bundle.open(tmp_path))
    assert (kept["c0"], kept["c1"]) == (ExpertProfile(rows=5), profile)
    labels = ["c0", "Exact.Name", "old", "base", "auto", "other"]
    assert [after.resolve(label) for label in labels] == ["c0", "c0", "c0", "base", None, None]


@pytest.mark.parametrize("alias", ["auto", "base", "c1"])
def test_an_alias_cannot_be_reserved_or_another_experts(shared, alias):
    with pytest.raises(InputError, match="reserved, or used twice"):
        Manifest.parse(with_aliases(Bundle.open(shared / "bundle").manifest, alias).model_dump())
