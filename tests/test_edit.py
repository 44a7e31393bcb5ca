"""Renaming, merging and dropping experts."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, load_file, save, save_file
from serving import chat, reference_reply, served
from tiny import DEMO_ROWS

from router_core import InputError, Router
from router_core.bundle.adding import free_id
from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.editing import merge_adapters
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import GATES, HEAD, LEDGER
from router_core.bundle.profile import read_profiles
from router_core.bundle.publishing import publish
from router_core.experts.files import block_of

QUESTIONS = [found["question"] for found in DEMO_ROWS[3::12]]


@pytest.fixture
def edit(cli, shared, tmp_path):
    def run(*flags, source=shared / "bundle"):
        cli("edit", source, "--out", tmp_path / "new", "--force", *flags)
        return Bundle.open(tmp_path / "new")

    return run


@pytest.fixture(scope="module")
def routes(shared):
    found = Router.load(shared / "bundle").route(QUESTIONS)
    assert {"c0", "c1", "c2"} <= {route.expert_id for route in found}
    return found


def test_old_names_reach_the_server_and_new_ones_its_metrics(edit, shared):
    old = Bundle.open(shared / "bundle")
    new = edit("--rename", f"{old.names['c0']}=मौसम", "--drop=c1")
    assert new.manifest.files.items() - old.manifest.files.items() <= {
        ("profile.json", new.manifest.files["profile.json"])
    }
    with served(new.folder) as client:

        def ask(model):
            reply = client.chat.completions.create(model=model, messages=chat("Hello"), max_tokens=2)
            return reply.model, reply.route["fallback"]

        assert {ask(label) for label in ("मौसम", "c0", old.names["c0"])} == {("मौसम", False)}
        assert {ask(label) for label in ("c1", old.names["c1"])} == {("general", True)}
        assert {client.models.retrieve(label).id for label in ("मौसम", old.names["c0"])} == {"मौसम"}
        assert 'expert="मौसम"' in client.get(str(client.base_url.join("/metrics")), cast_to=str)


def test_a_name_can_be_changed_back(edit, shared):
    name = Bundle.open(shared / "bundle").names["c0"]
    first = edit("--rename=c0=Billing.v2").folder
    expert = edit(f"--rename=Billing.v2={name}", source=first).manifest.experts[0]
    assert (expert.name, expert.aliases) == (name, ["Billing.v2"])


def test_merged_clusters_sum_their_votes_and_keep_the_trunk(edit, shared, routes):
    old, new = Bundle.open(shared / "bundle"), edit("--merge=c2,c0")
    router = Router.load(new.folder)
    pairs = list(zip(routes, router.route(QUESTIONS), strict=True))
    for before, after in pairs:
        assert after.fallback == before.fallback
        assert after.confidence >= before.confidence - 1e-6
        assert after.expert_id == "c2" or before.expert_id not in ("c0", "c2")
    assert any(after.confidence > before.confidence + 0.05 for before, after in pairs)

    trunk, merged = (load(new.read(f"experts/{i}/adapter_model.safetensors")) for i in ("trunk", "c2"))
    for name, weight in trunk.items():
        assert torch.equal(weight, merged[name]) == (block_of(name) < new.manifest.trunk.first_branch_block)
    assert new.single_prefill
    (reply,) = router.generate("Hello", expert=old.names["c0"], max_new_tokens=6)
    assert (reply.route.expert_id, reply.text) == ("c2", reference_reply(new.folder, "c2", chat("Hello"), 6))
    sizes, profile = read_profiles(old), read_profiles(new)["c2"]
    assert (profile.rows, profile.scores) == (sizes["c0"].rows + sizes["c2"].rows, [])


def test_a_merge_is_the_best_approximation_of_the_weighted_mean(tmp_path):
    torch.manual_seed(0)
    updates = []
    for name, rank, alpha, blocks in (("a", 2, 8, [1]), ("b", 3, 3, [0, 1])):
        (tmp_path / name).mkdir()
        config = {"r": rank, "lora_alpha": alpha, "layers_to_transform": blocks, "target_modules": ["q"]}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        shapes = {"A": (rank, 9), "B": (7, rank)}
        weights = {f"m.{b}.q.lora_{s}.weight": torch.randn(shapes[s]) for b in blocks for s in "AB"}
        save_file(weights, tmp_path / name / "adapter_model.safetensors")
        updates.append({b: update(weights, b) * alpha / rank for b in blocks})
    merge_adapters([tmp_path / "a", tmp_path / "b"], [3, 1], tmp_path)

    merged = load_file(tmp_path / "adapter_model.safetensors")
    u, values, vh = torch.linalg.svd(0.75 * updates[0][1] + 0.25 * updates[1][1])
    torch.testing.assert_close(update(merged, 1), u[:, :3] * values[:3] @ vh[:3], atol=1e-4, rtol=0)
    torch.testing.assert_close(update(merged, 0), 0.25 * updates[1][0], atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "adapter_config.json").read_text()) == config


def update(weights, block):
    return weights[f"m.{block}.q.lora_B.weight"] @ weights[f"m.{block}.q.lora_A.weight"]


def test_only_a_dropped_experts_prompts_move(edit, routes):
    new = edit("--drop=c1")
    fallen = {"expert": "general", "expert_id": "trunk", "fallback": True}
    expected = [replace(route, **fallen) if route.expert_id == "c1" else route for route in routes]
    assert Router.load(new.folder).route(QUESTIONS) == expected
    assert new.single_prefill
    assert not (new.folder / "experts/c1").exists()
    with pytest.raises(InputError, match="already been dropped"):
        edit("--drop=c1", source=new.folder)


def test_an_added_expert_can_be_merged_and_dropped(edit, shared, tmp_path):
    source = Bundle.open(shared / "bundle")
    width = len(load(source.read(HEAD))["whitening"])
    gate = {name: torch.zeros(1, width) for name in ("weights", "centres")}
    gate |= {"biases": torch.ones(1), "radii": torch.tensor([torch.inf])}  # it claims every prompt
    routing = source.manifest.routing.model_copy(update={"added": ["c4"]})
    expert, added = DraftExpert("c4", "extra", source.adapter_folders()["c0"]), tmp_path / "added"
    files = {GATES: save(gate)}
    manifest = source.manifest.model_copy(update={"routing": routing})
    publish(Draft.derived_from(source, [expert], files, manifest=manifest), added)

    for flag, expected in {
        "--merge=c0,c1": ("c4", False),
        "--merge=c1,extra": ("c1", False),
        "--drop=extra": ("trunk", True),
    }.items():
        new = edit(flag, source=added)
        (route,) = Router.load(new.folder).route("Hello")
        assert (route.expert_id, route.fallback) == expected
    assert (free_id(new), new.read(LEDGER)) == ("c5", source.read(LEDGER))


def test_the_fallback_follows_its_expert(edit, shared, tmp_path):
    copy = shutil.copytree(shared / "bundle", tmp_path / "copy")
    manifest = copy / "bundle.json"
    manifest.write_text(manifest.read_text().replace('"fallback": "trunk"', '"fallback": "c1"'))
    assert edit("--merge=c0,c1", source=copy).manifest.routing.fallback == "c0"
    assert edit("--drop=c1", source=copy).manifest.routing.fallback == "trunk"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to edit"),
        ("--drop=general", "is the trunk"),
        ("--merge=c0,trunk", "is the trunk"),
        ("--drop=c0 --drop=c1 --drop=c2", "the last expert"),
        ("--drop=base", "cannot be edited"),
        ("--drop=generel", "Did you mean 'general'"),
        ("--rename=c0", "takes OLD=NEW"),
        ("--rename=c0=auto", "reserved"),
        ("--rename=c0=general", "is taken"),
        ("--rename=c0=c1 --drop=c1", "is taken"),
        ("--rename=c0=x --rename=c1=x", "is taken"),
        ("--rename=c0=x --rename=c0=y", "renamed twice"),
        ("--rename=c0=a/b", "Try 'a-b'"),
        ("--rename=trunk=general", "already has"),
        ("--rename=c0=x --drop=c0", "cannot also"),
        ("--merge=c0,c1 --drop=c1", "cannot also"),
        ("--merge=c0,c1 --rename=c1=x", "from the first"),
        ("--merge=c0,c1 --merge=c1,c2", "merged twice"),
        ("--merge=c0,c0", "two or more"),
    ],
)
def test_senseless_edits_are_refused(edit, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        edit(*flags.split())
    assert not (tmp_path / "new").exists()
