"""The report, and the SQL recipes, on one study that has every part."""

import json
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from studies import rows, small_config, values, write_report
from tiny import write_jsonl

from flows.config import StudyConfig
from flows.latency import latency
from flows.study import study
from router_core import InputError
from storage.report.flow import lay_out

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1> 天气 날씨"
FIGURES = {
    "ari",
    "purity-language",
    "purity-format",
    "flow-average-k3",
    "flow-funnel-k3",
    "accuracy",
    "plugin-by-layer",
    "prefill",
    "routing-parts",
    "adapter-training",
    "funnel-training",
    "map",
}
TABLES = {
    "purity-table",
    "experts",
    "languages",
    "scores-all_layers",
    "scores-plugin",
    "sources",
    "omissions",
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("report")
    config = small_config(
        folder, tiny("llama"), representations=["average", "funnel"], layers=[0, 2], name="before"
    )
    hostile = [
        {
            "question": f"{HOSTILE}\x0b{n}",
            "answer": f"A quick brown fox jumps over {n} lazy dogs.",
            "split": "train" if n % 3 else "test",
            "topic": HOSTILE,
            "language": "<b>",
        }
        for n in range(60)
    ]
    config["sources"].append({"name": HOSTILE, "path": str(write_jsonl(folder / "hostile.jsonl", hostile))})
    config["experts"] |= {
        "representations": ["funnel"],
        "regimes": ["plugin", "all_layers"],
        "baselines": ["base", "multi_task"],
    }
    config["latency"] = {"prompt_tokens": [17, 32], "repeats": 1}
    study(StudyConfig.parse(config), str(folder / "workspace"))
    for flow in (study, latency):
        flow(StudyConfig.parse(config | {"name": "after"}), str(folder / "workspace"))
    write_report(folder / "workspace")
    return folder / "workspace"


def page_of(workspace):
    text = (workspace / "report.html").read_text(encoding="utf-8")
    specs = json.loads(re.search(r'id="specs">(.*?)</script>', text)[1])
    return (
        text,
        set(re.findall(r'<section id="([^"]+)"', text)),
        {name: spec["datasets"]["rows"] for name, spec in specs.items()},
    )


def test_a_report_has_every_part_and_opens_with_findings(workspace):
    text, sections, figures = page_of(workspace)
    assert (figures.keys(), sections) == (FIGURES, FIGURES | TABLES | {"findings", "rows"})
    ((layer, purity),) = values(
        workspace,
        "SELECT layer, purity FROM partition_purity WHERE run = 'after' AND split = 'test' AND "
        "representation = 'funnel' ORDER BY purity DESC, layer LIMIT 1",
    )
    topics = Counter(values(workspace, "SELECT topic FROM samples WHERE run = 'after' AND split = 'test'"))
    assert f"Without any clustering it is {max(topics.values()) / topics.total():.2f}." in text
    findings = text[: text.index("<nav>")]
    for words in (
        f"{purity:.2f} with funnel, layer {layer}",
        "The best of 2 sets of experts",
        "the base model",
        "first token",
    ):
        assert words in findings


def test_the_figures_show_what_sql_has(workspace):
    figures = page_of(workspace)[2]
    clusters = rows(workspace, "FROM purity WHERE run = 'after' AND split = 'train'")
    for name in ("purity-language", "purity-format"):
        bars = Counter()
        for row in figures[name]:
            bars[row["partition"], row["number"]] += row["part"]
        assert bars == pytest.approx(
            {(f"{c['representation']}, layer {c['layer']}", c["cluster"]): c["purity"] for c in clusters}
        )
    nodes = {
        (row["x"], row["label"]): row["rows"]
        for row in figures["flow-funnel-k3"]
        if "label" in row and row["x"]
    }
    assert nodes == {
        (1 + c["layer"] // 2, f"c{c['cluster']}"): c["size"]
        for c in clusters
        if c["representation"] == "funnel"
    }
    ari = values(
        workspace, "SELECT partition_id, against, ari FROM ari WHERE run = 'after' AND split = 'test'"
    )
    assert {(row["partition_id"], row["against"], row["ari"]) for row in figures["ari"]} == set(ari)


def test_scores_by_language_are_the_means_of_that_languages_answers(workspace):
    scores = defaultdict(list)
    same = "run, system, layer, regime, language, scorer"
    for *key, score in values(
        workspace, f"SELECT {same}, score FROM answers JOIN samples USING (run, sample_id)"
    ):
        scores[tuple(key)].append(score)
    for view in ("language_scores", "history.language_scores"):
        found = {row[:-2]: row[-2:] for row in values(workspace, f"SELECT {same}, n, score FROM {view}")}
        assert found == {key: (len(own), pytest.approx(fmean(own))) for key, own in scores.items()}
    table = re.search(r'<section id="languages">.*?</section>', page_of(workspace)[0], re.DOTALL)[0]
    assert "<td>&lt;b&gt;</td>" in table and "<td>de</td>" in table


def test_each_source_gets_the_scorers_that_its_answers_call_for(workspace):
    used = "SELECT DISTINCT source, scorer FROM {} WHERE source != 'overall'"
    chosen = {("calls", "call"), ("quiz", "choice"), ("quiz", "number"), (HOSTILE, "chrf")}
    assert set(values(workspace, used.format("answers JOIN samples USING (run, sample_id)"))) == chosen
    assert set(values(workspace, used.format("scores"))) == chosen | {("calls", "endpoint")}
    assert "In calls, an answer counts as right if it makes the same call" in page_of(workspace)[0]


def test_ribbons_fill_their_nodes_without_overlap():
    moves = [
        ("a", 0, None, 0, 3),
        ("a", 0, None, 1, 1),
        ("b", 0, None, 1, 4),
        ("a", 5, 0, 1, 3),
        ("a", 5, 1, 0, 1),
        ("b", 5, 1, 1, 4),
    ]
    drawn = lay_out(
        [dict(zip(["source", "layer", "before", "cluster", "n"], move, strict=True)) for move in moves],
        ["a", "b"],
        [0, 5],
    )
    for node in (row for row in drawn if "label" in row):
        ends = [
            r
            for r in drawn
            if "ribbon" in r and r["x"] == node["x"] and node["start"] <= r["start"] < node["end"]
        ]
        assert sum(row["rows"] for row in ends) == node["rows"] * (2 if node["x"] == 1 else 1)
        assert max(row["end"] for row in ends) == pytest.approx(node["end"])


def test_the_database_alone_gives_the_report_and_its_svg_files(cli, workspace, tmp_path):
    for name in ("workspace.json", "results.duckdb"):
        shutil.copy(workspace / name, tmp_path)
    cli("report", "--workspace", tmp_path, "--svg", tmp_path / "figures")
    assert page_of(tmp_path)[2] == page_of(workspace)[2]
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == FIGURES
    for path in (tmp_path / "figures").iterdir():
        tags = Counter(element.tag.rpartition("}")[2] for element in ElementTree.parse(path).iter())
        assert tags["path"] > 5 and not tags["script"]

    cli("report", "--workspace", tmp_path, "--run=before")
    assert page_of(tmp_path)[2].keys() == FIGURES - {"prefill", "routing-parts"}
    with pytest.raises(InputError, match="Did you mean 'before'"):
        cli("report", "--workspace", tmp_path, "--run=befor")


def test_parts_that_a_run_lacks_are_left_out(tiny, tmp_path):
    config = small_config(tmp_path, tiny("llama"), representations=["average"], tagger={"enabled": False})
    config["sources"] = [config["sources"][0] | {"columns": {"topic": None}}]
    study(StudyConfig.parse(config), str(tmp_path / "w"), "partition")
    write_report(tmp_path / "w")
    assert page_of(tmp_path / "w")[1] == {"findings", "ari", "map", "sources"}
    assert {row["split"] for row in page_of(tmp_path / "w")[2]["ari"]} == {"train"}  # too few test rows


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_it_draws_offline_and_text_stays_text(workspace):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic"]
        )
        page, problems, requests = browser.new_context(offline=True).new_page(), [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((workspace / "report.html").as_uri())
        page.wait_for_selector("body.drawn", timeout=120_000)
        assert page.locator(".figure svg.marks").count() == len(FIGURES)
        assert HOSTILE in page.inner_text("#sources")

        page.check("#map input[value=source]")
        page.locator("#map .mark-symbol.role-mark path[aria-label*='onerror']").last.hover(force=True)
        assert HOSTILE in page.inner_text("#vg-tooltip-element.visible")

        page.click("#ari summary", force=True)
        with page.expect_download() as download:
            page.click("#ari >> text=Save as SVG")
        assert download.value.path().read_text(encoding="utf-8").startswith("<svg")
        assert (problems, requests, page.evaluate("window.ran")) == ([], [page.url], None)


RECIPES = dict(
    re.findall(
        r"### ([^\n]*)\n[^#]*?```sql\n(.*?)```",
        (Path(__file__).parents[1] / "docs/studies.md").read_text(),
        re.DOTALL,
    )
)


@pytest.mark.parametrize("title", RECIPES)
def test_each_recipe_runs_and_finds_rows(workspace, title):
    assert rows(workspace, RECIPES[title])
