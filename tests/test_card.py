"""The model card, and what becomes of a user's changes to it."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load, save
from tiny import DEMO_ROWS

from router_core.bundle.card import card_body, front_matter
from router_core.bundle.card_file import write_card
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import HEAD
from router_core.bundle.profile import ExpertProfile, ExpertScore
from router_core.bundle.publishing import check_destination, publish
from router_core.errors import InputError
from router_core.partition.head import conformal_threshold


def test_the_card_has_the_experts_and_no_local_path(shared):
    bundle, card = Bundle.open(shared / "bundle"), ModelCard.load(shared / "bundle/README.md")
    assert card.data.base_model is None
    assert bundle.manifest.base.model not in card.content
    assert set(card.data.language) == {found["language"] for found in DEMO_ROWS}
    shown = MarkdownIt().enable("table").render(card.text)
    assert all(shown.count(f"<td>{expert.name}</td>") == 2 for expert in bundle.manifest.experts[:3])


@pytest.mark.parametrize(("revision", "expected"), [("0" * 40, "org/model"), ("sha256:0", None)])
def test_the_front_matter_is_valid_and_users_text_stays_text(shared, revision, expected):
    manifest = Bundle.open(shared / "bundle").manifest
    base = manifest.base.model_copy(update={"model": "org/model", "revision": revision})
    odd = "a|b <i>c</i> [d](e) *f* `g` \\ &amp; <!--"
    languages = {"no": 5, "pt-BR": 4, "unknown": 3, "x: [y": 2}
    profiles = {"c0": ExpertProfile(rows=14, languages=languages, words=[odd + "\n# h"])}
    manifest = manifest.model_copy(update={"base": base})
    card = ModelCard(f"---\n{front_matter(manifest, profiles)}---\n{card_body(manifest, profiles, True)}")
    assert (card.data.base_model, card.data.language) == (expected, ["no", "pt"])
    cells = [token.children for token in MarkdownIt().enable("table").parse(card.text) if token.children]
    assert [("text", odd + " # h")] in [[(part.type, part.content) for part in cell] for cell in cells]


@pytest.mark.parametrize("scorer", ["chrf", "call"])
def test_a_card_says_if_correctness_was_not_measured(shared, scorer):
    profiles = {"c0": ExpertProfile(rows=9, scores=[ExpertScore(scorer=scorer, n=3, score=0.8)])}
    body = card_body(Bundle.open(shared / "bundle").manifest, profiles, True)
    assert ("correctness was not measured" in body) == (scorer == "chrf")


def renewed(tmp_path, change):
    write_card(tmp_path, "tags: old\n", "Old scores.", [])
    card = tmp_path / "README.md"
    card.write_bytes(change(card.read_bytes()))
    for body in ("Between.", "New scores."):
        write_card(tmp_path, "tags: new\n", body, [tmp_path])
    return card.read_bytes()


@pytest.mark.parametrize(
    ("change", "present", "absent"),
    [
        (lambda text: text.replace(b"\n", b"\r\n"), [b"tags: new", b"New scores"], [b"Old", b"old"]),
        (lambda text: text + b"Caf\xe9", [b"tags: new", b"New scores", b"Caf\xe9"], [b"Old", b"Between"]),
        (
            lambda text: text.replace(b"---\n\n", b"---\nMine\n"),
            [b"tags: new\n---\nMine\n", b"New"],
            [b"Old"],
        ),
        (lambda text: text.replace(b"tags", b"license: mit\ntags"), [b"license: mit", b"New"], [b"Old"]),
    ],
)
def test_a_users_text_stays_while_the_rest_is_renewed(tmp_path, caplog, change, present, absent):
    text = renewed(tmp_path, change)
    assert [part for part in present + absent if part in text] == present
    assert "out of date" not in caplog.text


@pytest.mark.parametrize("change", [lambda text: text.replace(b"Old", b"My"), lambda _: b"My scores."])
def test_a_rewritten_card_is_kept_with_a_warning(tmp_path, caplog, change):
    text = renewed(tmp_path, change)
    assert b"My scores." in text
    assert b"New" not in text
    assert "may be out of date" in caplog.text


def test_the_hubs_files_neither_damage_a_bundle_nor_get_lost(shared, tmp_path, caplog):
    first, second = shutil.copytree(shared / "bundle", tmp_path / "first"), tmp_path / "second"
    (first / ".gitattributes").write_text("*.safetensors filter=lfs")
    (first / "README.md").write_text(text := (first / "README.md").read_text() + "Ask Support.")
    assert Bundle.open(first).fingerprint == Bundle.open(shared / "bundle").fingerprint
    for source, out in ((first, first), (first, second), (shared / "bundle", second)):
        publish(Draft.derived_from(Bundle.open(source)), out)
        assert (out / "README.md").read_text() == text
        assert (out / ".gitattributes").read_text() == "*.safetensors filter=lfs"

    (second / "README.md").write_text(text + " Or not.")
    publish(Draft.derived_from(Bundle.open(first)), second)
    assert (second / "README.md").read_text().endswith("Or not.")
    assert "edited too" in caplog.text
    (second / "README.md").unlink()
    assert Bundle.open(second).manifest.experts


def test_a_folder_with_only_a_readme_is_not_a_bundle_to_replace(tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(InputError, match="more than a bundle"):
        check_destination(tmp_path)


def test_the_card_promises_a_fallback_only_if_the_router_has_one(shared, tmp_path):
    source = Bundle.open(shared / "bundle")
    head = load(source.read(HEAD)) | {"threshold": conformal_threshold(torch.rand(32), 0.03)}
    publish(Draft.derived_from(source, files={HEAD: save(head)}), tmp_path / "few")
    cards = [(folder / "README.md").read_text() for folder in (source.folder, tmp_path / "few")]
    assert ["training data goes to" in card for card in cards] == [True, False]
