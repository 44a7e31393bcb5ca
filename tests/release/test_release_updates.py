"""`edit`, `add-expert` and `train --from` take a release's bundles."""

import json
import re
import shutil
from pathlib import Path

import pytest
from released import cases, changed_files, every, load, replies_of, select, weights

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import NGRAMS
from router_core.bundle.publishing import has_rare_ngrams

# Most of the frozen answers are longer than the bundles' limit.
ALLOW_CUTS = "--set=backbone.max_cut_rows=1"


def files_of(release, *runs):
    return [source["path"] for run in runs for source in release.read("runs")[run]["config"]["sources"]]


def splits_of(run):
    return set(select(f"SELECT question, history, split FROM samples WHERE run = '{run}'"))


@cases(every("bundles"), quick=["b3899e9/encoder", "c21e83a/edited", "c21e83a/old_settings"])
def test_a_renamed_expert_keeps_its_replies_and_its_old_name(release, name, cli):
    then = release.read("bundles")[name]
    first, *others = then["experts"]
    cli("edit", f"bundles/{name}", "--out=new", f"--rename={first}=renamed")
    router = load("new")
    assert router.experts == ["renamed", *others]
    assert router.generate("Hello", expert=first, max_new_tokens=1)[0].route.expert == "renamed"
    for reply, old in zip(replies_of(router, then), then["replies"], strict=True):
        assert (reply["route"]["expert_id"], reply["text"]) == (old["route"]["expert_id"], old["text"])


@cases(["b3899e9/extended", "c21e83a/extended"])
def test_experts_are_merged_and_dropped(release, name, cli):
    then = release.read("bundles")[name]
    first, second, *_ = then["experts"]
    cli("edit", f"bundles/{name}", "--out=new", f"--merge={first},{second}", "--drop=cooking")
    router = load("new")
    assert set(then["experts"]) - set(router.experts) == {second, "cooking"}

    def routes_of(*experts):
        return router.route([old["prompt"] for old in then["replies"] if old["route"]["expert"] in experts])

    assert {route.expert for route in routes_of(first, second)} == {first}
    assert {route.fallback for route in routes_of("cooking")} == {True}


@cases(every("bundles"), quick=["c21e83a/edited"])
def test_a_bundle_takes_a_new_expert(release, name, cli):
    then, old = release.read("bundles")[name], f"bundles/{name}"
    shutil.rmtree("workspace")  # the bundle is enough
    options = "--name=codes", "--out=more", "--set=experts.steps=2", ALLOW_CUTS
    cli("add-expert", old, "data/codes.jsonl", *options)

    router = load("more")
    assert router.experts == [*then["experts"], "codes"]
    assert "codes" in {route.expert for route in router.route([f"SPELL ZQX-{i}-KJW" for i in range(30)])}
    changed = {file for (file, _), _ in weights(old).items() - weights("more").items()}
    assert changed <= {"reference.safetensors", "gates.safetensors"}
    pairs = zip(replies_of(router, then), then["replies"], strict=True)
    stayed = [(reply, before) for reply, before in pairs if reply["route"]["expert"] != "codes"]
    assert len(stayed) > len(then["replies"]) / 2
    for reply, before in stayed:
        assert (reply["route"]["expert"], reply["text"]) == (before["route"]["expert"], before["text"])


@cases(
    ["b3899e9/trained", *(f"c21e83a/{name}" for name in ("trained", "nf4", "old_settings", "no_trunk"))],
    quick=["b3899e9/trained", "c21e83a/old_settings"],
)
def test_only_the_corrected_expert_is_retrained_and_no_row_changes_its_split(release, name, cli):
    """A bundle of b3899e9 has no ledger, so its rows are looked up in the workspace."""
    before, calls = splits_of(name), Path("data/calls.jsonl")
    ((question, cluster),) = select(
        f"""SELECT question, cluster FROM samples JOIN assignments USING (run, sample_id)
            WHERE run = '{name}' AND source = 'calls' AND split = 'train' ORDER BY sample_id LIMIT 1"""
    )
    rows = [json.loads(line) for line in calls.read_text(encoding="utf-8").splitlines()]
    next(row for row in rows if row["question"] == question)["answer"] = '{"name": "corrected"}'
    calls.write_text("".join(json.dumps(row) + "\n" for row in rows))

    cli("train", *files_of(release, name), "--from", f"bundles/{name}", "--out", "next")
    changed = changed_files(f"bundles/{name}", "next") - {NGRAMS}  # the rare ones go
    assert changed == {f"experts/c{cluster}/adapter_model.safetensors"}
    assert splits_of("train-next") == before


@cases(["c21e83a/trained"])
def test_retraining_on_the_same_files_cleans_a_bundle(release, name, cli, caplog):
    old = Path("bundles", name)
    shutil.rmtree("workspace")
    cli("edit", old, "--out=renamed", "--rename=c0=first")
    assert has_rare_ngrams(Bundle.open(old)) and "Before you share the bundle, clean it" in caplog.text

    cli("train", *files_of(release, name), "--from", old, "--out=clean")
    assert changed_files(old, "clean") == {NGRAMS} and not has_rare_ngrams(Bundle.open("clean"))
    for bundle, leaks in ((old, True), (Path("clean"), False)):
        assert any("models/llama" in path.read_text() for path in bundle.rglob("*.json")) == leaks
        assert bool(re.search(r'"[0-9a-f]{20}"', (bundle / "ledger.json").read_text())) == leaks
    assert load("clean").experts == release.read("bundles")[name]["experts"]


@cases(["b3899e9/extended", "b3899e9/encoder"], quick=["b3899e9/extended"])
def test_without_a_ledger_or_a_workspace_the_router_and_the_splits_stay(release, name, cli):
    before = splits_of("trained")
    shutil.rmtree("workspace")
    cli("train", *files_of(release, "trained"), "--from", f"bundles/{name}", "--out", "next")
    assert splits_of("train-next") == before
    changed = changed_files(f"bundles/{name}", "next")
    assert changed and all(file.startswith("experts/") for file in changed)
    assert load("next").experts == release.read("bundles")[name]["experts"]


@pytest.mark.long
@cases([f"c21e83a/{name}" for name in ("edited", "retrained", "single", "adopted")])
def test_a_bundle_is_retrained_with_the_request_log(release, name, cli):
    files = files_of(release, *(["trained", "extended"] if name == "edited" else [name]))
    shutil.rmtree("workspace")
    cli("train", *files, "data/requests.jsonl", "--from", f"bundles/{name}", "--out", "next", ALLOW_CUTS)
    logged = select("SELECT question, answer FROM samples WHERE source = 'requests'")
    assert set(logged) == {(old["question"], old["answer"]) for old in release.read("requests")}
    assert all(file.startswith("experts/") for file in changed_files(f"bundles/{name}", "next") - {NGRAMS})
    assert load("next").experts == release.read("bundles")[name]["experts"]
