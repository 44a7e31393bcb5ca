"""What a second run recomputes, and what a workspace survives."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter

import pytest
from prefect import get_client
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterName
from studies import rows, small_config, values, written
from tiny import save_model

import tasks.adapters
import tasks.partition
import tasks.states
from flows.config import StudyConfig
from flows.study import study
from router_core import InputError
from storage.workspace import FORMAT_VERSION

RESULTS = "SELECT expert, sample_id, answer, score FROM answers ORDER BY ALL"
EXPERTS = {"adapter": 3, "answers": 3, "scores": 1}
PARTITION = {"vectors": 1, "reduced": 1, "points": 1, "partition": 1, "head": 1}
# A head also reads the average vectors.
FROM_STATES = {"states": 1, "funnel": 1, **PARTITION, "vectors": 2}


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny, prefect_api):
    folder = tmp_path_factory.mktemp("first")
    study(StudyConfig.parse(small_config(folder, tiny("llama"))), str(folder / "workspace"))
    return folder / "workspace"


@pytest.fixture
def workspace(first, tmp_path):
    return shutil.copytree(first, tmp_path / "workspace")


@pytest.fixture
def config(tmp_path, tiny):
    return small_config(tmp_path, tiny("llama"))


def rebuilt(workspace, config, until=None):
    before = written(workspace)
    study(StudyConfig.parse(config), str(workspace), until)
    return Counter(name.split("/")[0] for name, _ in written(workspace) - before)


def test_a_moved_workspace_with_moved_data_recomputes_nothing(first, workspace, config):
    config["backbone"]["batch_tokens"] = 99
    config["experts"]["gradient_checkpointing"] = True
    assert rebuilt(workspace, config) == {}
    assert values(workspace, RESULTS) == values(first, RESULTS)
    counts = "SELECT (SELECT count(*) FROM {0}.runs), (SELECT count(*) FROM {0}.samples)"
    assert values(workspace, counts.format("main")) == [(1, 208)]
    assert values(workspace, counts.format("history")) == [(2, 416)]


def test_prefect_shows_a_reused_task_as_cached(workspace, config):
    config["partition"]["k"] = [17]
    for _ in range(2):
        rebuilt(workspace, config, "partition")
    wanted = TaskRunFilter(name=TaskRunFilterName(any_=["partition funnel L1 k17"]))
    with get_client(sync_client=True) as client:
        for _ in range(120):  # task runs reach the server in the background
            states = sorted(run.state_name for run in client.read_task_runs(task_run_filter=wanted))
            if states == ["Cached", "Completed"]:
                break
            time.sleep(0.25)
    assert states == ["Cached", "Completed"]


@pytest.mark.parametrize(
    ("section", "change", "expected"),
    [
        ("partition", {"k": [2]}, {"partition": 1, "head": 1, "adapter": 2, "answers": 2, "scores": 1}),
        ("experts", {"steps": 1}, EXPERTS),
        ("backbone", {"max_answer_tokens": 3}, EXPERTS),
        ("funnel", {"epochs": 1}, {"funnel": 1, **PARTITION, **EXPERTS}),
    ],
)
def test_a_setting_reruns_only_what_depends_on_it(workspace, config, section, change, expected):
    config[section] |= change
    assert rebuilt(workspace, config) == expected


def test_new_layers_are_read_in_one_pass_and_the_old_one_is_kept(workspace, config, monkeypatch):
    asked, read = set(), tasks.states.read_states
    monkeypatch.setattr(tasks.states, "read_states", lambda *a: asked.add(tuple(a[2])) or read(*a))
    found = rebuilt(workspace, config | {"layers": [0, 1, 2]}, "partition")
    assert found == {stage: 2 * count for stage, count in FROM_STATES.items()}
    assert asked == {(0, 2)}
    assert values(workspace, "FROM scores") == []


def test_a_file_edited_in_place_reruns_its_dependants(workspace, config, tmp_path):
    path = tmp_path / "quiz.jsonl"
    path.write_text(path.read_text().replace("What is 2 + 1?", "What is 1 + 2?"))
    assert rebuilt(workspace, config, "partition") == {"samples": 1, **FROM_STATES}
    assert len(rows(workspace, "FROM samples WHERE question = 'What is 1 + 2?'")) == 1


def test_a_local_model_is_known_by_its_content(workspace, config, tmp_path):
    config["backbone"]["model"] = str(shutil.copytree(config["backbone"]["model"], tmp_path / "model"))
    assert rebuilt(workspace, config) == {}
    save_model("qwen3", tmp_path / "model")
    assert rebuilt(workspace, config, "partition") == FROM_STATES


@pytest.mark.parametrize("damage", ["delete", "flip a bit", "cut the manifest"])
def test_a_damaged_adapter_alone_is_rebuilt(first, workspace, config, damage):
    folder = next(workspace.glob("artifacts/adapter/*"))
    if damage == "delete":
        shutil.rmtree(folder)
    elif damage == "flip a bit":
        data = (folder / "adapter_model.safetensors").read_bytes()
        (folder / "adapter_model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    else:
        (folder / "manifest.json").write_text('{"sta')
    assert rebuilt(workspace, config) == {"adapter": 1}
    assert values(workspace, RESULTS) == values(first, RESULTS)


def test_a_torn_prefect_result_costs_nothing(workspace, config):
    for result in (workspace / "prefect").iterdir():
        result.write_text('{"meta')
    assert rebuilt(workspace, config) == {}


def test_hidden_states_may_be_evicted_and_come_back_only_when_needed(workspace, config):
    shutil.rmtree(workspace / "artifacts/states")
    assert rebuilt(workspace, config) == {}
    config["representations"] = ["funnel", "attention"]
    assert rebuilt(workspace, config, "partition") == {"states": 1, **PARTITION}


def test_adapters_do_not_outlive_a_partition_that_came_out_differently(workspace, config, monkeypatch):
    cluster = tasks.partition.cluster_points
    monkeypatch.setattr(
        tasks.partition, "cluster_points", lambda *a: (cluster(*a)[0], (cluster(*a)[1] + 1) % 3)
    )
    shutil.rmtree(workspace / "artifacts/partition")
    assert rebuilt(workspace, config) == {"partition": 1, "head": 1, **EXPERTS}


def test_a_failed_run_publishes_what_it_has_and_a_rerun_trains_the_rest(workspace, config, monkeypatch):
    train = tasks.adapters.train_adapter

    def fail_last(*arguments, label, **options):
        if label.endswith("c2"):
            raise RuntimeError("pre-empted")
        return train(*arguments, label=label, **options)

    config["experts"]["steps"] = 1
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="pre-empted"):
        patch.setattr(tasks.adapters, "train_adapter", fail_last)
        rebuilt(workspace, config)
    assert values(workspace, "SELECT state, error, k FROM runs JOIN partitions USING (run)") == [
        ("failed", "pre-empted", 3)
    ]
    assert rebuilt(workspace, config) == EXPERTS | {"adapter": 1}


def test_an_open_sql_shell_blocks_neither_a_query_nor_a_run(workspace, config):
    shell = "import duckdb, sys; db = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", shell, workspace / "results.duckdb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        assert values(workspace, "SELECT run FROM runs") == [("small",)]
        rebuilt(workspace, config | {"name": "it's {other}"})
        assert values(workspace, "SELECT run FROM runs ORDER BY started") == [("small",), ("it's {other}",)]


def test_the_database_is_rebuilt_from_the_artifacts(first, workspace):
    (workspace / "results.duckdb").unlink()
    assert values(workspace, RESULTS) == values(first, RESULTS) != []


def test_a_newer_workspace_is_refused_and_left_alone(workspace, config):
    assert json.loads((workspace / "workspace.json").read_text()) == {"format_version": FORMAT_VERSION}
    (workspace / "workspace.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for use in (lambda: rebuilt(workspace, config), lambda: rows(workspace, "FROM runs")):
        with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
            use()
    assert len(list((workspace / "runs").iterdir())) == 1


def test_a_workspace_behind_a_url_gives_the_same_results(first, config):
    study(StudyConfig.parse(config), "memory://bucket/workspace")
    assert values("memory://bucket/workspace", RESULTS) == values(first, RESULTS)


def test_an_encoder_backbone_runs_until_the_partition(tmp_path, tiny, prefect_api):
    config = small_config(tmp_path, tiny("xlm_roberta"), representations=["attention", "funnel"])
    assert rebuilt(tmp_path / "workspace", config, "partition")["partition"] == 2
    assert len(rows(tmp_path / "workspace", "FROM assignments")) == 2 * 208
