"""The experts' names, scores and loss curves in the report, its colours, and how it shows text."""

import json
import re
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import vl_convert
from made_up_runs import ROUTED, answers, made_up_run, sample
from studies import values
from test_branches import NO, YES, train
from test_report_figures import find
from test_resume import CheckpointStore
from tiny import backbone_of

from flows.runtime.flow import typed_name
from router_core.bundle.folder import Bundle
from router_core.bundle.profile import read_profiles
from router_core.experts.training import _smoothed
from storage.report.loss_curves import loss_curves
from storage.report.page import _parts, render_report
from storage.report.row_list import row_list
from storage.report.summaries import summary
from storage.warehouse import run_results
from storage.workspace import Workspace

NAMES = {"c0": "banking", "c1": "travel", "trunk": "general", "base": "base"}
NOTE = "Add `--set a=<b>`. One is 'run `ls` now'."
SAID = {
    r'{"city": "\u6771\u4eac \ud83d\ude00", "cut": "\u00e9': '{"city": "東京 😀", "cut": "é',
    r'["\\u00e9 \u0022 \u202e \ud83d"]': r'["\\u00e9 \u0022 \u202e \ud83d"]',
    r"Write \u00e9 for that.": r"Write \u00e9 for that.",
}


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """Only one of its two partitions has experts. The map has mostly German rows, and the data English."""
    samples = [sample(n, "train", topic="t", language="en" if n > 1 else "de") for n in range(8)]
    clusters = [{"sample_id": s.sample_id, "cluster": n % 2} for n, s in enumerate(samples)]
    said = [row | {"answer": text} for row, text in zip(answers([1.0, 0.0, 0.0]), SAID, strict=True)]
    tables = [
        ("answers", {"system": "routed", **ROUTED}, said),
        ("answers", {"system": "single_adapter"}, answers([0.0, 1.0, None])),
    ]
    for columns in (ROUTED, ROUTED | {"partition_id": "other", "layer": 2}):
        tables.append(("assignments", columns | {"stage": "partition"}, clusters))
        tables.append(("points", columns, [row | {"x": 0, "y": 0} for row in clusters[:3]]))
    about = {"notes": [("waiting", NOTE)], "written": {"experts": NAMES}, "title": "Friday <run>"}
    samples += [sample(n) for n in range(3)]
    workspace = made_up_run(tmp_path_factory.mktemp("experts"), samples, tables, **about)
    with run_results(workspace) as results:
        parts = {part.name: part for part in _parts(results, with_rows=True)}
        yield SimpleNamespace(workspace=workspace, results=results, parts=parts)


def test_only_the_shipped_clusters_have_the_experts_names(made_up):
    parts, wanted = made_up.parts, ["banking", "travel", "c0", "c1"]
    assert [row["cluster"] for row in summary(made_up.results, "clusters")] == wanted
    assert [*dict.fromkeys(row["by_cluster"] for row in parts["map"].rows)] == wanted
    assert [*dict.fromkeys(row["cluster"].split()[0] for row in parts["purity-language"].rows)] == wanted
    assert [row["label"] for row in parts["flow-funnel-k2"].rows if "label" in row] == ["faq", *wanted]
    assert [row["expert"] for row in parts["purity-experts"].rows] == wanted[:2]
    one_adapter = replace(made_up.results, written={"experts": {"single_adapter": "general"}})
    assert [row["cluster"] for row in summary(one_adapter, "clusters")] == ["c0", "c1"] * 2


def test_an_expert_and_one_adapter_are_scored_on_the_same_rows(made_up):
    assert [
        (r["expert"], r["test rows"], r["score"], r["One adapter"]) for r in made_up.parts["experts"].rows
    ] == [
        ("banking", 1, "1.000", "0.000"),
        ("travel", 1, "0.000", "1.000"),
        ("general", 0, None, None),
    ]


def test_a_language_has_one_colour_on_the_map_and_in_the_bars(made_up):
    spec = made_up.parts["map"].spec()
    next(param for param in spec["params"] if param["name"] == "colour")["value"] = "language"
    (marks,) = find(vl_convert.vegalite_to_scenegraph(spec), lambda node: node.get("name") == "marks")
    (bars,) = find(made_up.parts["purity-language"].spec(), lambda node: {"domain", "range"} <= node.keys())
    colours = dict(zip(bars["domain"], bars["range"], strict=True))
    assert [mark["fill"] for mark in marks["items"]] == [colours[name] for name in ("de", "de", "en")]


def test_the_page_has_the_typed_title_code_in_notes_and_letters_in_json(made_up, monkeypatch):
    monkeypatch.setattr("storage.report.page._vega", lambda workspace: "")
    page = render_report(made_up.results, made_up.workspace).decode()
    assert page.startswith("<!doctype html>") and "<h1>Friday &lt;run&gt;</h1>" in page
    assert made_up.results.rows("report_runs")[0]["run"] == "made-up"
    assert "Add <code>--set a=&lt;b&gt;</code>. One is &#39;run `ls` now&#39;." in page
    data = row_list(made_up.results).data
    assert [data["texts"][row["answers"][-1]] for row in data["rows"]] == [*SAID.values()]


@pytest.mark.parametrize(
    ("deployment", "scheduled", "name"), [("d", False, "typed"), ("d", True, None), (None, False, None)]
)
def test_only_a_run_that_a_person_started_has_a_typed_name(monkeypatch, deployment, scheduled, name):
    run = SimpleNamespace(name="typed", deployment_id=deployment, auto_scheduled=scheduled)
    monkeypatch.setattr(
        "flows.runtime.flow.FlowRunContext", SimpleNamespace(get=lambda: SimpleNamespace(flow_run=run))
    )
    assert typed_name() == name


def test_a_long_curve_is_smoothed_and_ends_at_the_last_step():
    curve = _smoothed(range(1, 1002))
    assert len(curve) <= 50 and (curve[21], curve[1001]) == (11, fmean(range(988, 1002)))


def test_a_resumed_adapter_has_the_checks_from_before_the_kill(tiny, tmp_path):
    def run(store):
        return train(
            backbone_of(tiny("llama")), tmp_path, YES[:2], NO[:2], keep_best=True, store=store
        ).curves

    store = CheckpointStore(kill_at=2)
    with pytest.raises(KeyboardInterrupt):
        run(store)
    whole = run(None)
    assert run(store) == whole and [*whole["validation"]] == [*whole["train"]] == [1, 2, 3]


def test_a_trained_bundles_report_has_its_curves_and_its_experts_scores(shared):
    bundle, workspace = Bundle.open(shared / "bundle"), shared / "workspace"
    page = (workspace / "report.html").read_text(encoding="utf-8")
    rows = json.loads(re.search(r'id="specs">(.*?)</script>', page)[1])["adapter-training"]["datasets"][
        "rows"
    ]
    kept = "expert, steps, validation_loss, loss FROM adapters JOIN adapter_curves USING (expert)"
    kept = values(workspace, f"SELECT DISTINCT {kept} WHERE split = 'validation' AND step = kept_step")
    assert len(kept) == 5 and all(stored == drawn for *_, stored, drawn in kept)

    steps = {expert: count for expert, count, *_ in kept}
    wanted = {bundle.names[c]: (steps["trunk"] + 1, steps["trunk"] + steps[c]) for c in ("c0", "c1", "c2")}
    wanted |= {"general (trunk)": (1, steps["trunk"]), "One adapter": (steps["trunk"] + 1, 24)}
    drawn = {row["adapter"]: [] for row in rows}
    for row in (row for row in rows if row["split"] == "train"):
        drawn[row["adapter"]].append(row["step"])
    assert {name: (min(own), max(own)) for name, own in drawn.items()} == wanted
    assert not list(bundle.folder.rglob("*.parquet"))

    cells = [
        f"<td>{score.n}</td><td>{score.score:.3f}</td><td>{score.one_adapter:.3f}</td>"
        for profile in read_profiles(bundle).values()
        for score in profile.scores
    ]
    assert cells and all(cell in page for cell in cells)


def test_a_study_with_hundreds_of_adapters_draws_few(shared):
    with run_results(Workspace.open(str(shared / "workspace"))) as results:
        results.database.execute(
            """INSERT INTO stored.run_artifacts
            SELECT a.* REPLACE ('c' || n AS expert, if(n < 200, partition_id, 'other') AS partition_id)
            FROM stored.run_artifacts a, range(3, 400) numbers(n) WHERE expert = 'c0'"""
        )
        (figure,) = loss_curves(results)
        (scale, *_) = find(figure.spec(), lambda node: {"domain", "range"} <= node.keys())
        assert len({*scale["range"]}) == len({row["adapter"] for row in figure.rows}) < 20
        assert "of 200 experts" in figure.caption

        results.database.execute("DELETE FROM stored.adapter_curves")  # as in an earlier release
        assert list(loss_curves(results)) == []
