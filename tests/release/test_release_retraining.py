"""`train --from` takes a release's bundles."""

import json
import shutil
from pathlib import Path

import pytest
from released import select, weights

from router_core import Router

pytestmark = pytest.mark.usefixtures("unpacked", "prefect_api")


def files_of(release, run):
    return [source["path"] for source in release.read("runs")[run]["config"]["sources"]]


def changed_files(old, new):
    return {file for (file, _), _ in weights(old).items() ^ weights(new).items()}


def test_with_its_workspace_only_the_corrected_expert_is_retrained(release, cli):
    splits = "SELECT question, split FROM samples WHERE run = '{}'"
    before, calls = dict(select(splits.format("trained"))), Path("data/calls.jsonl")
    rows = [json.loads(line) for line in calls.read_text(encoding="utf-8").splitlines()]
    row = next(row for row in rows if before[row["question"]] == "train")
    row["answer"] = '{"name": "corrected"}'
    calls.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (route,) = Router.load("bundles/trained").route(row["question"])

    cli("train", *files_of(release, "trained"), "--from", "bundles/trained", "--out", "next")
    assert changed_files("bundles/trained", "next") == {
        f"experts/{route.expert_id}/adapter_model.safetensors"
    }
    assert dict(select(splits.format("train-next"))) == before


@pytest.mark.parametrize("name", ["extended", "encoder"])
def test_without_it_the_router_and_the_test_rows_stay(release, cli, name):
    old, files = f"bundles/{name}", files_of(release, "trained")
    before = set(select("SELECT question FROM samples WHERE run = 'trained' AND split = 'test'"))
    shutil.rmtree("workspace")
    cli("train", *files, "--from", old, "--out", "next")
    assert set(select("SELECT question FROM samples WHERE split = 'test'")) == before
    changed = changed_files(old, "next")
    assert changed and all(file.startswith("experts/") for file in changed)
    assert Router.load("next").experts == release.read("bundles")[name]["experts"]
