"""A release's workspace opens whole, and nothing in it is built again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from released import (
    RELEASES,
    as_released,
    digest,
    each,
    execute,
    manifests,
    rows_of,
    select,
    stages,
    weights,
    with_setting,
    with_url,
)

from flows.export import export
from router_core.bundle.folder import Bundle

pytestmark = pytest.mark.usefixtures("unpacked")

# These say when, where and with what a run was executed, so a rerun changes them.
ABOUT_THE_EXECUTION = {f"main.{name}" for name in ("runs", "tasks", "models", "packages", "latency")}


def runs_of(*flows):
    return [
        (release.version, name)
        for release in RELEASES
        for name, run in release.read("runs").items()
        if run["flow"] in flows
    ]


def results(release):
    return {view for view in release.read("views") if view.startswith("main.")} - ABOUT_THE_EXECUTION


def assert_views(release, only=None):
    columns = release.read("surface")["sql"]
    for view, then in release.read("views").items():
        if only is not None and view not in only:
            continue
        rows = rows_of(view, columns[view])
        if "rows" not in then:
            assert digest(rows) == then, view
            continue
        # A computed view: its floats may differ in their last bits, and it may gain rows.
        exact = [i for i, kind in enumerate(columns[view].values()) if kind != "DOUBLE"]
        now = {tuple(row[i] for i in exact): row for row in rows}
        assert len(now) == len(rows), view
        for old in then["rows"]:
            assert now.get(tuple(old[i] for i in exact)) == pytest.approx(old, abs=1e-9), view


@pytest.mark.parametrize("database", ["stored", "deleted"])
def test_the_views_give_the_recorded_rows(release, cli, database):
    if database == "deleted":
        Path("workspace/results.duckdb").unlink()
    printed = cli("sql", "SELECT count(*) AS n FROM scores", "--format", "json")
    assert json.loads(printed) == [{"n": release.read("views")["main.scores"]["count"]}]
    assert_views(release)


@pytest.mark.parametrize(("version", "name"), each("runs"))
def test_a_rerun_builds_nothing(release, name, prefect_api, unasked_url):
    run, before = release.read("runs")[name], manifests()
    executions = select("SELECT run_id FROM history.runs")
    out = Path(run["arguments"].get("out", "nothing"))
    old_output = out.read_bytes() if out.is_file() else weights(out)

    returned = execute(run, unasked_url)  # it replaces the release's own bundle or file

    timings = {"latency"} if run["flow"] == "latency" else set()  # no timing is ever reused
    assert before - manifests() == set()
    assert stages(manifests() - before) == timings
    assert len(select("SELECT run_id FROM history.runs")) == len(executions) + 1
    tasks = select(f"SELECT DISTINCT stage, state FROM tasks WHERE run = '{name}'")
    assert {state for stage, state in tasks if stage not in timings} == {"cached"}
    assert_views(release, results(release))
    if run["flow"] == "synthesize":
        assert out.read_bytes() == old_output
        assert run["returns"].items() <= returned.items()
    elif run["flow"] == "add_expert":  # the gate is fitted anew, and its last bits depend on the CPU
        changed = {file for (file, _), _ in old_output.items() - weights(out).items()}
        assert changed <= {"reference.safetensors", "gates.safetensors"}
        for field in ("expert", "new_prompts", "old_prompts"):
            assert getattr(returned, field) == run["returns"][field]
    else:
        assert old_output.items() <= weights(out).items()


@pytest.mark.parametrize(("version", "name"), runs_of("study", "train"))
def test_plan_finds_nothing_to_build(release, name, cli, unasked_url):
    config = with_url(as_released(release.read("runs")[name]["config"]), unasked_url)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    plan = json.loads(cli("plan", "config.yaml", "--format", "json"))
    assert {row["to build"] for row in [*plan["stages"], *plan["adapters"]]} == {0}
    assert plan["unknown"] == []


def test_saved_replies_and_hidden_states_serve_new_steps(release, prefect_api, unasked_url):
    for stage in ("tags", "verdicts", "synthetic"):
        shutil.rmtree(f"workspace/artifacts/{stage}")
    shutil.rmtree("workspace/runs")  # only for speed: each stage would load them all into the database
    runs, before = release.read("runs"), manifests()
    judged = runs["judged"]
    judged["config"] = with_setting(judged["config"], "representations", ["funnel", "attention"])
    judged["config"] = with_setting(judged["config"], "experts.representations", ["funnel"])
    for name in ("judged", "written_calls", "written_pairs"):
        execute(runs[name], unasked_url)
    built = stages(manifests() - before)
    assert built >= {"tags", "verdicts", "synthetic", "vectors"}
    assert not built & {"states", "shards", "funnel", "adapter", "answers"}


@pytest.mark.parametrize(("version", "name"), runs_of("study", "adopt", "add_expert"))
def test_a_run_has_its_report(name, cli):
    cli("report", "--run", name)
    assert name in Path("workspace/report.html").read_text(encoding="utf-8")


def test_export_gives_the_same_bundles(release):
    shutil.rmtree("data")  # it needs no data file
    cells = {name: then["export"] for name, then in release.read("bundles").items() if then["export"]}
    assert cells
    for name, cell in cells.items():
        export(f"again-{name}", "workspace", **cell)
        then = weights(f"bundles/{name}")
        assert then and then.items() <= weights(f"again-{name}").items(), name
        assert Bundle.open(f"again-{name}").manifest.format_version == 1  # so that release can still read it


def test_gc_removes_only_what_no_latest_execution_needs(release, cli):
    before, replies = manifests(), set(Path("workspace/replies").rglob("*.json"))
    cli("gc")
    assert manifests() == before
    cli("gc", "--delete")
    # One earlier execution had another K, and stopped at the partition.
    removed = sorted(name.partition("/")[0] for name, _ in before - manifests())
    assert removed == ["head", "omissions", "partition"]
    kept = manifests()
    cli("gc", "--states", "--delete")
    assert "shards" in stages(kept - manifests()) <= {"shards", "states"}
    assert replies and all(path.exists() for path in replies)
    assert_views(release, results(release) | ABOUT_THE_EXECUTION)
