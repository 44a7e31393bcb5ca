"""A release's workspace opens whole. Runs that need no removed setting keep their cache and their losses."""

import hashlib
import json
import math
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from released import assert_route, cases, changed_files, connect, every, load, replies_of, select, weights

from flows.adopt import adopt
from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.extend import add_expert
from flows.study import study
from flows.synthesize import SynthesisConfig, synthesize
from flows.train import train
from router_core.bundle.folder import Bundle
from router_core.bundle.publishing import has_rare_ngrams

FLOWS = {
    "study": (study, StudyConfig),
    "train": (train, TrainConfig),
    "adopt": (adopt, StudyConfig),
    "add_expert": (add_expert, StudyConfig),
    "synthesize": (synthesize, SynthesisConfig),
}
SYNTHESES = ["b3899e9/written_calls", "b3899e9/written_pairs"]
STUDIES = [run for run in every("runs") if run not in (*SYNTHESES, "b3899e9/timed")]
# The other studies need settings that no longer exist, or have a trunk whose learning rate decayed.
REPEATABLE = ["c21e83a/extended", "c21e83a/adopted", "c21e83a/paper"]
# These say when, where and with what a run was executed, so a rerun changes them.
ABOUT_THE_EXECUTION = {f"main.{name}" for name in ("runs", "tasks", "models", "packages")}


def execute(run, url, **arguments):
    """Call the flow of an entry of runs.json, with its endpoints at `url` and its output in `again`."""
    flow, kind = FLOWS[run["flow"]]
    config = {
        name: section | {"url": url} if isinstance(section, dict) and section.get("url") else section
        for name, section in run["config"].items()
    }
    arguments = run["arguments"] | ({"out": "again"} if "out" in run["arguments"] else {}) | arguments
    return flow(config=kind.parse(config), workspace="workspace", **arguments)


def manifests():
    """Each finished artifact, as its stage and key, with the time of its writing."""
    found = Path("workspace").glob("artifacts/*/*/manifest.json")
    return {(path.parent.parent.name, path.parent.name, path.stat().st_mtime_ns) for path in found}


def stages(artifacts):
    return {stage for stage, _, _ in artifacts}


@pytest.fixture
def views(release):
    """Each recorded view, with the columns and types that it has in the release's own database."""
    listed = """SELECT table_schema || '.' || table_name,
        list([column_name, data_type] ORDER BY ordinal_position)
        FROM information_schema.columns GROUP BY 1"""
    columns = dict(select(listed))
    return {view: then | {"columns": dict(columns[view])} for view, then in release.read("views").items()}


def rows_of(database, view, columns):
    """As JSON values."""
    names = ", ".join(f'"{name}"' for name in columns)

    def plain(value, kind):
        if value is not None and kind in ("JSON", "TIMESTAMP"):
            return json.loads(value) if kind == "JSON" else value.isoformat()
        return value

    rows = database.sql(f"SELECT {names} FROM {view}").fetchall()
    return [list(map(plain, row, columns.values())) for row in rows]


def digest(rows):
    lines = sorted(json.dumps(row, sort_keys=True) for row in rows)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def assert_views(views):
    with connect() as database:
        found = {view: rows_of(database, view, then["columns"]) for view, then in views.items()}
    for view, then in views.items():
        rows = found[view]
        if "rows" not in then:
            assert (len(rows), digest(rows)) == (then["count"], then["sha256"]), view
            continue
        # A computed view: its floats may differ in their last bits, and it may gain rows.
        exact = [i for i, kind in enumerate(then["columns"].values()) if kind != "DOUBLE"]
        now = {tuple(row[i] for i in exact): row for row in rows}
        assert len(now) == len(rows), view
        for old in then["rows"]:
            assert now.get(tuple(old[i] for i in exact)) == pytest.approx(old, abs=1e-9), view


def latest(views):
    return {view: then for view, then in views.items() if view.startswith("main.")}


@pytest.mark.parametrize("database", ["stored", pytest.param("deleted", marks=pytest.mark.long)])
def test_the_views_give_the_recorded_rows(views, cli, database):
    if database == "deleted":
        Path("workspace/results.duckdb").unlink()
    printed = cli("sql", "SELECT count(*) AS n FROM scores", "--format", "json")
    assert json.loads(printed) == [{"n": views["main.scores"]["count"]}]
    assert_views(views)


@cases(STUDIES, quick=["b3899e9/trained", "c21e83a/old_settings"])
def test_a_run_has_its_report(release, name, cli):
    cli("report", "--run", name)
    assert name in Path("workspace/report.html").read_text(encoding="utf-8")


def test_export_gives_the_same_bundles(release, monkeypatch):
    """Only the names may differ: they are chosen when a bundle is written."""
    monkeypatch.setattr("router_core.pooling.ngrams.MIN_UNITS", 1)  # then no n-gram is too rare
    shutil.rmtree("data")  # it needs no data file
    exported = {name: then for name, then in release.read("bundles").items() if then["export"]}
    assert exported
    for name, then in exported.items():
        old, new = Path("bundles", name), Path("exported", name)
        export(new, "workspace", **then["export"])
        assert weights(old) and changed_files(old, new) == set(), name
        assert Bundle.open(new).manifest.prompting == Bundle.open(old).manifest.prompting, name
        for reply, recorded in zip(replies_of(load(new), then), then["replies"], strict=True):
            assert_route(reply["route"], recorded["route"] | {"expert": reply["route"]["expert"]})
            assert reply["text"] == recorded["text"], name


@cases(["c21e83a/trained"])
def test_export_leaves_out_the_ngrams_that_give_text_away(release, name):
    old = Path("bundles", name)
    export("clean", "workspace", run=name)
    assert changed_files(old, "clean") == {"ngrams.safetensors"}
    assert has_rare_ngrams(Bundle.open(old)) and not has_rare_ngrams(Bundle.open("clean"))


@pytest.mark.parametrize("commit", [pytest.param("b3899e9", marks=pytest.mark.long), "c21e83a"])
def test_gc_removes_only_what_no_latest_run_needs(views, cli):
    before, replies = manifests(), set(Path("workspace/replies").rglob("*.json"))
    cli("gc")
    assert manifests() == before
    cli("gc", "--delete")
    # One earlier run had another K, and stopped at the partition.
    assert sorted(stage for stage, _, _ in before - manifests()) == ["head", "omissions", "partition"]
    kept = manifests()
    cli("gc", "--states", "--delete")
    assert "shards" in stages(kept - manifests()) <= {"shards", "states"}
    assert replies and all(path.exists() for path in replies)
    assert_views(latest(views))


@cases(REPEATABLE, quick=["c21e83a/paper"])
def test_a_rerun_builds_nothing_but_the_scores_of_sums(release, name, views, unasked_url):
    run, before = release.read("runs")[name], manifests()
    runs = select("SELECT run_id FROM history.runs")
    has_sums = bool(select(f"FROM answers WHERE run = '{name}' AND scorer = 'number'"))
    execute(run, unasked_url)

    rebuilt = {"scores"} if has_sums else set()
    assert before <= manifests() and stages(manifests() - before) == rebuilt
    assert len(select("SELECT run_id FROM history.runs")) == len(runs) + 1
    built = select(f"SELECT stage FROM tasks WHERE run = '{name}' AND state != 'cached'")
    assert {stage for (stage,) in built} == rebuilt
    assert_views({view: then for view, then in latest(views).items() if view not in ABOUT_THE_EXECUTION})
    if old := run["arguments"].get("out"):
        # A gate is fitted anew, and its last bits depend on the CPU.
        refitted = {"reference.safetensors", "gates.safetensors"} if run["flow"] == "add_expert" else set()
        assert changed_files(old, "again") <= refitted
        assert load("again").experts == release.read("bundles")[name]["experts"]


@cases(SYNTHESES, quick=SYNTHESES[:1])
def test_saved_replies_give_the_same_synthetic_rows(release, name, unasked_url):
    for folder in ("artifacts/synthetic", "runs"):
        shutil.rmtree(f"workspace/{folder}")
    run = release.read("runs")[name]
    execute(run, unasked_url, out="again.jsonl")
    assert Path("again.jsonl").read_bytes() == Path(run["arguments"]["out"]).read_bytes()


def draw_as_the_release(dropout, rows, share):
    """The same seed then drops the same elements: their places in the flattened rows, by geometric gaps."""
    size, places = rows.numel(), torch.tensor([-1])
    while places[-1] < size:
        uniform = torch.rand(int(size * share + 4 * math.sqrt(size * share)) + 1)
        gaps = (uniform.log() / math.log1p(-share)).clamp(max=2 * size).long() + 1
        places = torch.cat([places, places[-1] + gaps.cumsum(0)])
    return places[places < size][1:], 1 - share


def compute_without_a_new_seed(gradients, batch):
    with patch("torch.manual_seed"):
        return gradients._fitted(lambda size: gradients._backward(batch, 0, size))


def zero_places(values, places):
    return values if places is None else values.view(-1).scatter_(0, places, 0).view_as(values)


@cases(["c21e83a/extended", "c21e83a/paper"], quick=["c21e83a/extended", "c21e83a/paper"])
def test_a_seeded_run_gives_the_recorded_losses(release, name, unasked_url, monkeypatch):
    monkeypatch.setattr("router_core.pooling.ngrams.MIN_UNITS", 1)  # then the clusters are the release's
    monkeypatch.setattr("router_core.pooling.ngrams._PENALTY_POWER", 0)
    monkeypatch.setattr("router_core.experts.fused_lora.Dropout.draw", draw_as_the_release)
    monkeypatch.setattr("router_core.experts.fused_lora._zero", zero_places)
    monkeypatch.setattr("router_core.experts.optimizer.Gradients.compute", compute_without_a_new_seed)

    def losses():
        adapters = (
            "SELECT system, expert, regime, steps, train_rows, train_loss, validation_loss FROM adapters"
        )
        funnel = "SELECT layer, seed, epoch, split, loss, cosine FROM funnel_curves"
        return [
            row for sql in (adapters, funnel) for row in select(f"{sql} WHERE run = '{name}' ORDER BY ALL")
        ]

    then = losses()
    assert then
    for path in Path("workspace").iterdir():
        if path.is_dir() and path.name != "replies":  # the judge's and the tagger's
            shutil.rmtree(path)
    execute(release.read("runs")[name], unasked_url)
    for now, old in zip(losses(), then, strict=True):
        assert now[:-2] == old[:-2]
        assert now[-2:] == pytest.approx(old[-2:], rel=1e-4), old
