"""`train --from`, the quality check and `compare`, on copies of the bundle of the `shared` fixture."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from studies import shared_config, values
from tiny import DEMO_ROWS, write_jsonl

import flows.retraining
from flows.cli import app
from flows.config import TrainConfig
from flows.train import plan_training, train
from router_core import Router
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.errors import InputError
from storage.runs import all_runs
from storage.workspace import Workspace

ROUTER = ("head.safetensors", "funnel.safetensors", "ngrams.safetensors", "reference.safetensors")


@pytest.fixture
def seen(shared, tmp_path, monkeypatch):
    """Makes a copy of the bundle and its workspace the working folder. Gives the rows that it has seen."""
    monkeypatch.chdir(shutil.copytree(shared, tmp_path / "copy"))
    questions = {question for (question,) in values("workspace", "SELECT question FROM samples")}
    return [row for row in DEMO_ROWS if row["question"] in questions]


def retraining(tiny, rows, **changes):
    sources = [{"path": str(write_jsonl(Path("data.jsonl").absolute(), rows))}]
    return TrainConfig.parse(
        {"name": "again", "backbone": {"model": tiny("llama")}, "sources": sources} | changes
    )


def notes():
    return {note["kind"]: note["text"] for note in all_runs(Workspace.open("workspace"))[-1].notes}


def splits(run):
    return dict(values("workspace", f"SELECT question, split FROM samples WHERE run = '{run}'"))


def adapters(bundle):
    folders = Bundle.open(bundle).adapter_folders()
    return {
        name: [file.read_bytes() for file in sorted(folder.iterdir())] for name, folder in folders.items()
    }


def changed(old, new):
    before, after = adapters(old), adapters(new)
    assert before.keys() == after.keys()
    return {name for name in before if before[name] != after[name]}


def exit_status(*arguments):
    return app([str(argument) for argument in arguments], standalone_mode=False)


def test_only_the_experts_whose_rows_changed_are_retrained(seen, tiny, cli):
    router, before = Router.load("bundle"), splits("served")
    unseen = [row for row in DEMO_ROWS if row not in seen]
    routes = router.route([row["question"] for row in unseen])
    added = [row for row, route in zip(unseen, routes, strict=True) if route.expert_id == "c1"]
    far = [row for row, route in zip(unseen, routes, strict=True) if route.fallback]
    # Another order, file name and seed, and a new row that links an old test row to a training row.
    held, learned = (next(row for row in seen if before[row["question"]] == s) for s in ("test", "train"))
    link = held | {"group": learned["group"]}
    write_jsonl(Path("week2.jsonl"), [*added, *far, link, *reversed(seen)])

    printed = cli("train", "week2.jsonl", "--from", "bundle", "--out", "next", "--set", "seed=5")

    old, new = Bundle.open("bundle"), Bundle.open("next")
    assert changed("bundle", "next") == {"c1", "trunk"}
    assert all(old.read(name) == new.read(name) for name in ROUTER)
    assert (new.names, new.manifest.routing, new.manifest.trunk) == (
        old.names,
        old.manifest.routing,
        old.manifest.trunk,
    )
    prompts = [row["question"] for row in seen[:100]]
    assert Router.load("next").route(prompts) == router.route(prompts)
    after = splits("train-next")
    assert before.items() <= after.items()
    groups = {row["group"] for row in seen if before[row["question"]] != "train"} | {link["group"]}
    assert all((after[row["question"]] == "train") == (row["group"] not in groups) for row in [*added, *far])
    learns = sum(after[row["question"]] == "train" for row in added)
    assert f"Retrained 2 of 4 experts, for these rows: {old.names['c1']} ({learns} new); " in printed
    assert re.search(rf"{old.names['c1']}, \d\.\d+ to \d\.\d+ on \d+ questions", notes()["compared"])
    was, now = (json.loads(cli("describe", name, "--format=json")) for name in ("bundle", "next"))
    assert (now[0], now[1]["rows"], now[1]["typical"]) == (was[0], was[1]["rows"] + learns, was[1]["typical"])
    assert now[1]["scores"][0]["one_adapter"] is None

    unfit = {row["question"] for row in far if after[row["question"]] == "train"}
    (saved,) = Path("workspace/unfit").iterdir()
    assert unfit and f"{len(unfit)} training rows fit no expert, so the fallback learns" in notes()["unfit"]
    assert {
        json.loads(line)["question"] for line in cli("inspect", saved, "--format=jsonl").splitlines()
    } == unfit

    answers = "SELECT question, expert, answers.answer FROM answers JOIN samples USING (run, sample_id)"
    scored = values("workspace", f"{answers} WHERE run = 'train-next' AND system = 'routed'")
    served = Router.load("next").generate([question for question, *_ in scored])
    assert [(r.route.expert_id, r.text.strip()) for r in served] == [tuple(row[1:]) for row in scored]

    cli("train", "week2.jsonl", "--from", "next", "--out", "next")  # as a schedule does, with no new rows
    assert Bundle.open("next").fingerprint == new.fingerprint and "unchanged" in notes()
    with pytest.raises(InputError, match="retrained a bundle"):
        cli("export", "--run", "train-next", "--out", "exported")


@pytest.mark.parametrize("kind", ["edited", "appended", "far"])
def test_a_correction_is_learned_and_checked(seen, tiny, kind):
    before = splits("served")
    rows = [row for row in seen if before[row["question"]] == "train"]
    rows = [{"question": mark * 12} for mark in "~#0qZ"] if kind == "far" else rows
    routes = Router.load("bundle").route([row["question"] for row in rows])
    row, route = next(pair for pair in zip(rows, routes, strict=True) if pair[1].fallback == (kind == "far"))
    data = [*(other for other in seen if kind != "edited" or other is not row), row | {"answer": "weather"}]
    long = {"retrain": {"passes": 150}, "experts": {"branch_rate": 2}}  # a tiny model learns slowly
    train(retraining(tiny, data, **long), "next", from_bundle="bundle")
    assert changed("bundle", "next") == {route.expert_id}
    assert ("(1 new)" if kind == "far" else "(1 corrected)") in notes()["retrained"]
    assert ("replaced" in notes()) == (kind == "appended") and notes()["learned"].startswith("1 of the 1 ")
    old, new = (Router.load(bundle).generate(row["question"])[0] for bundle in ("bundle", "next"))
    assert old.text != "weather" == new.text and old.route == new.route


def test_the_corrections_that_did_not_hold_are_listed(seen, tiny):
    before = splits("served")
    row = next(row for row in seen if before[row["question"]] == "test")
    data = [*seen, {"question": row["question"], "answer": "weather"}]
    train(retraining(tiny, data, experts={"branch_rate": 1e-6}), "next", from_bundle="bundle")
    assert splits("again")[row["question"]] == "train" and "have left the" in notes()["released"]
    assert (
        notes()["learned"].startswith("0 of the 1 corrected") and row["question"][:60] in notes()["learned"]
    )
    (saved,) = Path("workspace/unlearned").iterdir()
    first = json.loads(saved.read_text().splitlines()[0])
    assert first["reply"] == Router.load("next").generate(row["question"])[0].text.strip() != first["answer"]


def test_a_bundle_with_one_adapter_and_no_ledger_is_retrained_and_extended(seen, tiny, cli):
    config = shared_config(tiny)
    config["experts"]["ship"] = "best"  # both score 0
    train(TrainConfig.parse(config), "one")
    manifest = json.loads(Path("one/bundle.json").read_text())
    del manifest["files"]["ledger.json"]
    Path("one/bundle.json").write_text(json.dumps(manifest))
    Path("one/ledger.json").unlink()

    sums = [
        {"question": f"What is {n} + 1?", "answer": "A", "choices": [str(n + 1), "no"]} for n in range(40)
    ]
    cli(
        "add-expert",
        "one",
        write_jsonl(Path("sums.jsonl"), sums),
        "--out=two",
        "--name=sums",
        "--set=experts.steps=1",
    )
    more = [row for row in DEMO_ROWS if row not in seen][:30]
    train(retraining(tiny, [*seen, *sums, *more]), "next", from_bundle="two")
    assert changed("two", "next") == {"single_adapter"}
    with pytest.raises(InputError, match="that the expert sums of the bundle"):
        train(TrainConfig.parse(config), "two")
    prompts = [row["question"] for row in seen[:30]]
    assert Router.load("next").route(prompts) == Router.load("two").route(prompts)


def test_the_new_rows_alone_are_refused_and_unused_settings_are_named(seen, tiny, caplog):
    with pytest.raises(InputError, match=r"lack \d+ of the \d+ questions .* give the old files too"):
        plan_training(
            retraining(tiny, [r for r in DEMO_ROWS if r not in seen]), "next", "workspace", "bundle"
        )
    config = retraining(tiny, seen, partition={"k": 9}, experts={"rank": 4, "batch_size": 2}, layers=2)
    job = plan_training(config, "next", "workspace", "bundle")
    assert "so it ignores layers, partition.k, experts.rank." in caplog.text
    assert (job.plan.config.experts.batch_size, job.plan.config.experts.learning_rate) == (2, 0.01)


def test_the_limit_on_answers_can_grow_and_that_on_prompts_is_not_advised(seen, tiny, caplog):
    def limit(rows, **backbone):
        config = retraining(tiny, rows, backbone={"model": tiny("llama"), **backbone})
        return plan_training(config, "next", "workspace", "bundle").plan.config.backbone.max_answer_tokens

    assert limit(seen) == 8  # the bundle's max_cut_rows is 1
    with pytest.raises(InputError, match="would be cut") as stopped:
        limit(seen, max_cut_rows=0, max_answer_tokens=8)
    advised = int(re.search(r"Pass --set backbone.max_answer_tokens=(\d+)\. ", str(stopped.value))[1])
    assert limit(seen, max_cut_rows=0, max_answer_tokens=advised) == advised
    assert 8 < limit(seen, max_cut_rows=0.1) <= advised and "ignored" not in caplog.text

    long = [row | {"question": f"{row['question']} {'~' * 150}", "group": None} for row in seen[:200]]
    with pytest.raises(InputError, match="so train a new bundle") as stopped:
        limit([*seen, *long], max_cut_rows=0.1)
    assert "--set" not in str(stopped.value)


def test_the_check_refuses_a_worse_bundle_and_accepts_an_equal_one(seen, tiny, capsys):
    first, config = Bundle.open("bundle").fingerprint, shared_config(tiny) | {"scorer": "chrf"}
    config["experts"]["baselines"] = []
    shutil.copytree("bundle", "first")
    untrained = config | {"experts": config["experts"] | {"total_steps": 3, "learning_rate": 1e-6}}
    train(TrainConfig.parse(untrained), "bundle")
    assert Bundle.open("bundle").fingerprint == first
    assert changed("bundle", "bundle-refused") == {"c0", "c1", "c2", "trunk"}
    assert "loses to the one at bundle" in notes()["refused"] and "--force" in notes()["refused"]

    data = write_jsonl(Path("data.jsonl"), seen)
    capsys.readouterr()
    assert exit_status("compare", "bundle", "bundle-refused", data, "--scorer=chrf", "--format=json") == 3
    found = json.loads(capsys.readouterr().out)
    assert found["overall"]["ci_high"] < 0 and found["prompts"] == len(seen)
    assert found["overall"]["n"] == sum(split != "train" for split in splits("served").values())
    assert sum(row["n"] for row in found["scores"] if row["expert"] != "overall") == found["overall"]["n"]

    equal = config | {"routing": config["routing"] | {"false_alarms": 0.14}}  # the same adapters
    train(TrainConfig.parse(equal), "bundle")
    assert "shows no clear difference" in notes()["checked"] and "refused" not in notes()
    assert Bundle.open("bundle").fingerprint != first

    train(TrainConfig.parse(untrained), "bundle", force=True)
    assert "checked" not in notes() and not changed("bundle", "bundle-refused")


def test_a_retraining_that_does_harm_leaves_the_bundle_and_exits_with_3(seen, tiny, capsys):
    before, first = splits("served"), Bundle.open("bundle").fingerprint
    wrong = [row | {"answer": "???"} if before[row["question"]] == "train" else row for row in seen]
    data = write_jsonl(Path("data.jsonl"), wrong)
    assert exit_status("train", data, "--from=bundle", "--out=bundle", "--scorer=chrf") == 3
    printed = capsys.readouterr().out
    assert Bundle.open("bundle").fingerprint == first and Ledger.read(Bundle.open("bundle-refused")).later
    assert "A fresh start would be better" in printed and "keep the previous bundle" in printed

    again = "train", data, "--from=bundle", "--out=bundle", "--scorer=chrf"
    assert exit_status(*again) == 3 and not Path("bundle-refused-2").exists()
    exit_status("edit", "bundle-refused", "--out=bundle-refused", "--rename=c0=mine")
    assert exit_status(*again) == 3 and Bundle.open("bundle-refused-2").names["c0"] != "mine"
    assert Bundle.open("bundle-refused").names["c0"] == "mine"


def test_after_an_edit_a_merged_expert_is_retrained_and_compare_counts_the_dropped(seen, tiny, cli):
    names = Bundle.open("bundle").names
    cli("edit", "bundle", "--out=edited", "--merge=c0,c1", "--drop=c2", "--rename=c0=both")
    train(retraining(tiny, seen), "next", from_bundle="edited")
    assert changed("edited", "next") == {"c0", "trunk"}  # the fallback gets the dropped expert's rows
    assert re.search(r"both \((\d new, )?merged\)", notes()["retrained"])  # it may get a dropped expert's row
    assert Bundle.open("next").manifest.resolve(names["c1"]) == "c0"

    few = write_jsonl(Path("few.jsonl"), seen[::10])
    found = json.loads(cli("compare", "bundle", "next", few, "--format=json", "--all-rows"))
    routes = Router.load("bundle").route([row["question"] for row in seen[::10]])
    dropped = sum(route.expert_id == "c2" for route in routes)
    assert found["moved"] == [{"from": names["c2"], "to": names["trunk"], "prompts": dropped}]
    assert found["overall"]["n"] == len(routes)


def rewrite_manifest(change):
    manifest = json.loads(Path("bundle/bundle.json").read_text())
    change(manifest)
    Path("bundle/bundle.json").write_text(json.dumps(manifest))


def lose_model():
    rewrite_manifest(lambda manifest: manifest["base"].update(model="./gone", revision="r", fingerprint="f"))


def lose_ledger():
    rewrite_manifest(lambda manifest: manifest["files"].pop("ledger.json"))
    Path("bundle/ledger.json").unlink()


@pytest.mark.parametrize(
    ("harm", "topics", "message"),
    [
        (lose_model, None, "cannot run"),
        (lambda: Path("bundle/head.safetensors").write_bytes(b""), None, "cannot run.* damaged"),
        (lose_ledger, None, "does not list its training rows"),
        (lambda: None, {"weather"}, r"lack \d+ of the \d+ questions"),
    ],
)
def test_a_bundle_that_cannot_be_compared_stops_train_before_any_work(seen, tiny, harm, topics, message):
    harm()
    rows = [row for row in seen if not topics or row["topic"] in topics]
    config = retraining(tiny, rows, encoder={"model": tiny("xlm_roberta")})
    with pytest.raises(InputError, match=f"{message}.* --force"):
        train(config, "bundle", "fresh")
    assert not Path("fresh").exists()
    assert plan_training(config, "bundle", "fresh", force=True).train_rows


@pytest.mark.parametrize(("publisher", "new"), [("publish", 0), ("publish_checked", 1)])
def test_an_edit_during_a_retraining_is_not_lost(seen, tiny, cli, monkeypatch, publisher, new):
    publish = getattr(flows.retraining, publisher)

    def edit_first(*arguments, **options):
        cli("edit", "bundle", "--out=bundle", "--rename=c0=mine")
        return publish(*arguments, **options)

    monkeypatch.setattr(flows.retraining, publisher, edit_first)
    rows = seen + [{"question": "Is it windy in Graz?", "answer": "No.", "split": "train"}] * new
    with pytest.raises(InputError, match="Another command changed the bundle"):
        train(retraining(tiny, rows), "bundle", from_bundle="bundle")
    assert Bundle.open("bundle").names["c0"] == "mine"


@pytest.mark.parametrize(("out", "deployment"), [("models/bundle", None), ("next", "an id")])
def test_a_missing_folder_is_not_taken_for_a_hub_id(seen, tiny, monkeypatch, out, deployment):
    monkeypatch.setattr("flows.planning.from_bundle.deployment", SimpleNamespace(id=deployment))
    monkeypatch.setattr("router_core.bundle.folder.download", lambda _: pytest.fail("it went to the Hub"))
    with pytest.raises(InputError, match="There is no bundle at models/bundle"):
        plan_training(retraining(tiny, seen), out, "workspace", "models/bundle")
