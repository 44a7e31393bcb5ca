import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from prefect.flows import load_flow_from_entrypoint
from tiny import write_jsonl

from router_core import InputError, Router
from router_core.settings import Settings
from storage.workspace import Workspace

COMMAND = Path(sys.executable).with_name("funnel-router")
ROOT = Path(__file__).parents[1]


@pytest.fixture
def sql(cli, tmp_path):
    Workspace.create(str(tmp_path))
    return lambda query, format: cli("sql", query, "--workspace", tmp_path, "--format", format)


@pytest.mark.operations
@pytest.mark.long  # the README's test runs the demo too
@pytest.mark.parametrize("reducer", ["none", "umap"])
def test_the_demo_starts_its_own_server_and_ends_cleanly(tmp_path, tiny, reducer):
    settings = [f"backbone.model={tiny('llama')}", "layers=1", "sources.0.limit=150", "funnel.epochs=1"]
    settings += ["backbone.max_cut_rows=1", "experts.steps=1"]
    settings += [f"encoder.model={tiny('xlm_roberta')}", f"partition.reducer={reducer}"]
    done = subprocess.run(
        [COMMAND, "demo", *(part for setting in settings for part in ("--set", setting))],
        cwd=tmp_path,
        env=os.environ | {"PREFECT_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert not any(word in done.stderr.lower() for word in ("warning", "traceback", "error")), done.stderr
    assert done.stderr.count("Estimated time") == 1
    assert done.stdout.endswith("run: funnel-router serve workspace/bundle\n")
    for expected in (
        "What each cluster holds",
        "average",
        "topic purity",
        "Experts (4)",
        "帮我订6晚酒店吧",
        "Base model",
    ):
        assert expected in done.stdout
    assert len(Router.load(tmp_path / "workspace/bundle").experts) == 4 + 1  # and the trunk


def test_an_error_is_one_line_on_stderr_and_a_non_zero_exit(tmp_path):
    done = subprocess.run([COMMAND, "study", "nothing.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: 'nothing.yaml' is neither a config file nor a preset (demo, paper).\n"


def test_the_command_line_and_the_public_api_import_nothing_heavy():
    heavy = "{'torch', 'transformers', 'prefect', 'duckdb', 'umap', 'sklearn'}"
    code = f"import sys, flows.cli; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_inspect_prints_samples_as_read(cli, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"Q": "[red]Größe\x1b[2J?", "x": "S", "y": "M", "answer": "y"}])
    mapping = ["--column", "question=Q", "--column", "choices=x", "--column", "choices=y"]
    assert json.loads(cli("inspect", path, *mapping, "--format", "jsonl")) == {
        "question": "[red]Größe\x1b[2J?",
        "answer": "M",
        "format": "mcq",
        "choices": ["S", "M"],
    }
    assert "[red]Größe\\x1b[2J?" in cli("inspect", path, *mapping)


def test_results_are_utf_8_in_any_locale(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "天气", "answer": "a"}])
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "天气".encode() in subprocess.check_output(
        [COMMAND, "inspect", path, "--format", "jsonl"], env=ascii_only
    )


def test_sql_prints_json_exactly_and_csv_without_formulas(sql):
    query = "SELECT '=1+1' AS a, '-5' AS b, -2 AS c, NULL AS d, sum(1) AS e, 0.5 AS f, 'x,\"天\"' AS g"
    expected = {"a": "=1+1", "b": "-5", "c": -2, "d": None, "e": 1, "f": 0.5, "g": 'x,"天"'}
    assert json.loads(sql(query, "json")) == [expected]
    assert list(csv.reader(io.StringIO(sql(query, "csv")))) == [
        list("abcdefg"),
        ["'=1+1", "-5", "-2", "", "1", "0.5", 'x,"天"'],
    ]
    assert "assignments" in sql("SHOW TABLES", "table")


@pytest.mark.parametrize(
    ("query", "message"),
    [("FROM scroes", "scroes"), ("DELETE FROM stored.runs", "read-only"), ("", "no table")],
)
def test_a_bad_query_is_an_input_error(sql, query, message):
    with pytest.raises(InputError, match=message):
        sql(query, "table")


def test_sql_makes_no_workspace(cli, tmp_path):
    with pytest.raises(InputError, match="no workspace"):
        cli("sql", "FROM runs", "--workspace", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_each_deployment_names_a_flow_whose_typed_parameters_it_fits():
    flows = {}
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        flow = load_flow_from_entrypoint(deployment["entrypoint"])
        flows[flow.name] = flow.parameters
        assert isinstance(flow.validate_parameters(deployment["parameters"])["config"], Settings)
    assert list(flows) == ["study", "train", "latency", "synthesize"]
    assert list(flows["study"].properties) == ["config", "workspace", "until"]
    assert "BackboneConfig" in flows["study"].definitions


def test_a_missing_extra_is_named_with_its_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.errors.find_spec", lambda module: None)
    monkeypatch.setattr("fsspec.url_to_fs", Mock(side_effect=ImportError("Install s3fs to access S3")))
    for extra, command in [
        ("serve", ["serve", tmp_path]),
        ("ray", ["study", "demo", "--workspace", "memory://w", "--set", "compute.ray_address=127.0.0.1:1"]),
        ("s3", ["sql", "FROM runs", "--workspace", "s3://bucket"]),
        ("s3", ["inspect", "s3://bucket/a.csv"]),
    ]:
        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match=rf"pip install 'funnel-router\[{extra}\]'"),
        ):
            patch.setattr(Workspace, "at", Mock() if extra == "ray" else Workspace.at)
            cli(*command)
