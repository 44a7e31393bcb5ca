"""Runs are found by their id, and each keeps its own results. These tests use the public interface only."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prefect.flows import load_flow_from_entrypoint
from services import BIN
from studies import small_config, values, written
from tiny import DEMO_ROWS, write_jsonl

from flows.config import StudyConfig
from flows.config_file import train_config
from flows.export import export
from flows.study import study
from flows.train import train
from router_core import read_samples
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.data.known_rows import prompts_of, row_hash

SMALL = {
    "layers": 1,
    "funnel": {"recipe": "paper", "width": 8, "epochs": 1},
    "partition": {"k": 2, "reducer": "none"},
    "backbone.max_answer_tokens": 4,
    "backbone.max_cut_rows": 1,
    "experts.steps": 1,
}
FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in SMALL.items()]
OVERRIDES = [flag.removeprefix("--set=") for flag in FLAGS]
ALWAYS_EXPERTS = "--set=experts.ship=experts"
SYSTEMS = "SELECT system, expert, sample_id, answer FROM history.answers WHERE run_id = '{}' ORDER BY ALL"


def data_file(folder, topic):
    return write_jsonl(folder / f"{topic}.jsonl", [row | {"topic": topic} for row in DEMO_ROWS[::5]])


def files_of(bundle):
    return json.loads((bundle / "bundle.json").read_text())["files"]


@pytest.mark.operations
def test_two_runs_at_once_with_one_name_each_write_their_own_bundle(
    cli, tiny, tmp_path, prefect_api, monkeypatch
):
    """The second run starts and ends while the first one is writing its first adapter."""
    from peft import PeftModel

    workspace, save, others = tmp_path / "workspace", PeftModel.save_pretrained, []

    def command(topic):
        place = ["--out", tmp_path / topic / "bundle", "--workspace", workspace]
        return ["train", data_file(tmp_path, topic), "--model", tiny("llama"), *place, *FLAGS, ALWAYS_EXPERTS]

    def save_after_other_run(*arguments, **options):
        if not others:
            monkeypatch.setenv("PREFECT_API_URL", prefect_api)
            other = [BIN / "funnel-router", *command("calls"), "--set=sources.0.limit=120"]
            others.append(subprocess.run(other, capture_output=True, text=True))
        return save(*arguments, **options)

    monkeypatch.setattr(PeftModel, "save_pretrained", save_after_other_run)
    printed = cli(*command("faq"))
    assert others[0].returncode == 0, others[0].stderr
    for topic in ("faq", "calls"):
        learned = Ledger.read(Bundle.open(tmp_path / topic / "bundle")).splits["train"]
        assert learned and {*learned} <= prompts_of(map(row_hash, read_samples(data_file(tmp_path, topic))))

    sizes = values(
        workspace,
        "SELECT run_id, count(*) FROM history.runs JOIN history.samples USING (run_id) WHERE split = 'test' "
        "GROUP BY run_id, started ORDER BY started",
    )
    assert sizes[0][1] != sizes[1][1]
    for said, (_, questions) in zip((printed, others[0].stdout), sizes, strict=True):
        assert f", {questions} test questions" in said

    before = written(workspace)
    cli("gc", "--delete", "--workspace", workspace)
    assert written(workspace) == before
    cli("export", "--run", sizes[0][0], "--out", tmp_path / "again", "--workspace", workspace)
    assert files_of(tmp_path / "again") == files_of(tmp_path / "faq/bundle")


def test_export_takes_the_funnel_that_the_experts_were_trained_with(tiny, tmp_path):
    config = small_config(tmp_path, tiny("llama"), layers=[0, 2])
    config["experts"]["steps"], config["partition"]["k"] = 1, [2]
    for name, seeds in (("rerun", [0]), ("rerun", [1, 0]), ("fresh", [1])):
        study(StudyConfig.parse(config | {"seeds": seeds}), str(tmp_path / name))
    for layer in (0, 2):
        for name in ("rerun", "fresh"):
            export(tmp_path / f"{name}-{layer}", str(tmp_path / name), layer=layer)
        rerun, fresh = (
            json.loads((tmp_path / f"{n}-{layer}/bundle.json").read_text()) for n in ("rerun", "fresh")
        )
        assert rerun["files"]["funnel.safetensors"] == fresh["files"]["funnel.safetensors"]
        assert rerun["experts"] == fresh["experts"]


def deployment(entrypoint, model, data):
    """The flow and the parameters of a shipped deployment, with a tiny model and small settings."""
    project = yaml.safe_load((Path(sys.modules["flows"].__file__).parents[1] / "prefect.yaml").read_text())
    parameters = next(d for d in project["deployments"] if d["entrypoint"] == entrypoint)["parameters"]
    config = parameters["config"]
    config |= {key: value for key, value in SMALL.items() if "." not in key}
    config |= {
        "backbone": {"model": model, "max_answer_tokens": 4, "max_cut_rows": 1},
        "sources": [{"path": str(data)}],
    }
    config["experts"] = config.get("experts", {}) | {"steps": 1, "learning_rate": None}
    return load_flow_from_entrypoint(entrypoint), parameters


def test_the_command_python_and_the_deployment_run_the_same_job(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, model, workspace = data_file(tmp_path, "faq"), tiny("llama"), tmp_path / "workspace"
    cli("train", data, "--model", model, "--out", "by-command", *FLAGS)
    ((by_command,),) = values(workspace, "SELECT run_id FROM runs")
    expected, built = values(workspace, SYSTEMS.format(by_command)), written(workspace)
    assert {row[0] for row in expected} == {"routed", "base", "single_adapter", "lookup"}

    flow, parameters = deployment("flows.train:train", model, data)
    plain = {key: value for key, value in parameters["config"].items() if key != "name"}
    for out, run_id in [
        ("workspace/bundle", flow(**parameters)),
        ("by-python", train(train_config([str(data)], model, OVERRIDES), "by-python")),
        ("by-study-config", train(StudyConfig.parse(plain), "by-study-config")),
    ]:
        assert values(workspace, SYSTEMS.format(run_id)) == expected
        assert files_of(tmp_path / out) == files_of(tmp_path / "by-command")
    assert written(workspace) == built

    nightly, nightly_parameters = deployment("flows.study:study", model, data)
    nightly(**nightly_parameters)
    shown = values(
        workspace, f"SELECT DISTINCT system FROM scores WHERE run = '{parameters['config']['name']}'"
    )
    assert ("single_adapter",) in shown


def test_train_keeps_the_settings_that_a_config_states(tiny, tmp_path):
    config = small_config(tmp_path, tiny("llama"), routing={"method": "centroid"})
    del config["representations"], config["name"]
    config["encoder"] = {"model": tiny("xlm_roberta")}
    config["experts"] |= {"representations": ["average"], "baselines": ["majority"]}
    train(StudyConfig.parse(config), str(tmp_path / "bundle"), str(tmp_path / "w"))
    assert values(tmp_path / "w", "SELECT run, config ->> '$.routing.method' FROM runs") == [
        ("study", "centroid")
    ]
    found = values(tmp_path / "w", "SELECT DISTINCT system, representation FROM scores ORDER BY ALL")
    assert found == [("lookup", None), ("majority", None), ("routed", "average")]


def test_a_study_with_the_same_name_leaves_a_bundles_artifacts_alone(cli, tiny, tmp_path, caplog):
    config, workspace = small_config(tmp_path, tiny("llama")), tmp_path / "w"
    run_id = train(StudyConfig.parse(config), str(tmp_path / "bundle"), str(workspace))
    study(StudyConfig.parse(config | {"partition": {"k": 2, "reducer": "none"}}), str(workspace))
    cli("gc", "--delete", "--workspace", workspace)
    assert len(values(workspace, f"FROM history.adapters WHERE run_id = '{run_id}'")) == 3
    assert f"The run {run_id} is also named 'small'" in caplog.text

    shutil.rmtree(tmp_path / "bundle")
    cli("gc", "--delete", "--workspace", workspace)
    assert not values(workspace, f"FROM history.adapters WHERE run_id = '{run_id}'")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, pytest.param(ValueError, marks=pytest.mark.long)])
@pytest.mark.real_run
def test_each_run_keeps_its_report_and_a_stopped_one_replaces_none(cli, tiny, tmp_path, monkeypatch, stop):
    config, workspace = small_config(tmp_path, tiny("llama")), tmp_path / "w"
    finished = study(StudyConfig.parse(config), str(workspace))
    page = (workspace / "report.html").read_text()
    assert 'id="accuracy"' in page

    def interrupt(*_, **__):
        raise stop

    monkeypatch.setattr("peft.PeftModel.save_pretrained", interrupt)
    config["experts"]["steps"] = 1
    with pytest.raises((KeyboardInterrupt, RuntimeError)):
        study(StudyConfig.parse(config), str(workspace))
    assert (
        (workspace / "report.html").read_text()
        == page
        == (workspace / f"reports/{finished}.html").read_text()
    )
    ((stopped, state),) = values(workspace, "SELECT run_id, state FROM runs")
    assert f"state is {state}" in (workspace / f"reports/{stopped}.html").read_text() and state != "completed"

    reports = [workspace / "report.html", workspace / f"reports/{finished}.html"]
    for report in reports:
        report.unlink()
    cli("report", "--run", finished, "--workspace", workspace)
    assert [report.read_text() for report in reports] == [page, page]
    shutil.rmtree(workspace / "artifacts/scores")  # as `gc` does once a later run has completed
    (workspace / "results.duckdb").unlink()
    cli("report", "--run", finished, "--workspace", workspace)
    assert reports[1].read_text() == page != reports[0].read_text()
