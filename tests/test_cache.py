"""What a second run recomputes, and what a workspace survives."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from prefect import get_client
from prefect.client.schemas.filters import (
    ArtifactFilter,
    FlowRunFilter,
    LogFilter,
    TaskRunFilter,
    TaskRunFilterName,
)
from prefect.logging.handlers import APILogHandler
from studies import rows, small_config, stages_built, values, written
from tiny import save_model

import tasks.adapters
import tasks.partition
import tasks.states
from flows.config import StudyConfig
from flows.study import study
from router_core import InputError
from router_core.errors import TasksFailed
from storage.workspace import FORMAT_VERSION

RESULTS = "SELECT expert, sample_id, answer, score FROM answers ORDER BY ALL"
EXPERTS = {"adapter": 3, "answers": 3, "scores": 1}
PARTITION = {"vectors": 1, "reduced": 1, "points": 1, "partition": 1, "head": 1}
# A head also reads the average vectors.
FROM_STATES = {"states": 1, "shards": 1, "funnel": 1, **PARTITION, "vectors": 2}
OMISSIONS = {"omissions": 1}  # a run that trains no expert cuts no answer, so its list is another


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
    return stages_built(workspace, before)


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
        ("backbone", {"max_answer_tokens": 3}, {"omissions": 1, **EXPERTS}),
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
    assert found == {stage: 2 * count for stage, count in FROM_STATES.items()} | {"shards": 1, **OMISSIONS}
    assert asked == {(0, 2)}
    assert values(workspace, "FROM scores") == []


def test_a_file_edited_in_place_reruns_its_dependants(workspace, config, tmp_path):
    path = tmp_path / "quiz.jsonl"
    path.write_text(path.read_text().replace("What is 2 + 1?", "What is 1 + 2?"))
    assert rebuilt(workspace, config, "partition") == {"samples": 1, **OMISSIONS, **FROM_STATES}
    assert len(rows(workspace, "FROM samples WHERE question = 'What is 1 + 2?'")) == 1


def test_a_local_model_is_known_by_its_content(workspace, config, tmp_path):
    config["backbone"]["model"] = str(shutil.copytree(config["backbone"]["model"], tmp_path / "model"))
    assert rebuilt(workspace, config) == {}
    save_model("qwen3", tmp_path / "model")
    assert rebuilt(workspace, config, "partition") == OMISSIONS | FROM_STATES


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
    shutil.rmtree(workspace / "artifacts/shards")
    assert rebuilt(workspace, config) == {}
    config["representations"] = ["funnel", "attention"]
    assert rebuilt(workspace, config, "partition") == {"shards": 1, **OMISSIONS, **PARTITION}


def test_adapters_do_not_outlive_a_partition_that_came_out_differently(workspace, config, monkeypatch):
    cluster = tasks.partition.cluster_points
    monkeypatch.setattr(
        tasks.partition, "cluster_points", lambda *a: (cluster(*a)[0], (cluster(*a)[1] + 1) % 3)
    )
    shutil.rmtree(workspace / "artifacts/partition")
    assert rebuilt(workspace, config) == {"partition": 1, "head": 1, **EXPERTS}


def test_one_failed_adapter_lets_the_others_finish_and_a_rerun_trains_only_it(workspace, config, monkeypatch):
    train, tries = tasks.adapters.train_adapter, []

    def fail_first(*arguments, label, **options):
        if label.endswith("c0"):
            tries.append(label)
            raise RuntimeError("pre-empted")
        return train(*arguments, label=label, **options)

    config["experts"] |= {"steps": 1, "baselines": ["base"]}
    with (
        monkeypatch.context() as patch,
        pytest.raises(TasksFailed, match=r"lora funnel L1 plugin c0: .*pre-empted"),
    ):
        patch.setattr(tasks.adapters, "train_adapter", fail_first)
        rebuilt(workspace, config)
    assert len(tries) == 3
    assert values(workspace, "SELECT state, error LIKE '%plugin c0%' FROM runs") == [("failed", True)]
    assert values(workspace, "SELECT expert FROM adapters ORDER BY ALL") == [("c1",), ("c2",)]
    assert values(workspace, "SELECT DISTINCT system FROM scores") == [("base",)]
    assert values(workspace, "SELECT task FROM tasks WHERE state = 'failed'") == [
        ("lora funnel L1 plugin c0",)
    ]
    assert rebuilt(workspace, config) == {"adapter": 1, "answers": 1, "scores": 1}


@pytest.mark.parametrize(("error", "tries"), [(ConnectionError("reset"), 2), (InputError("bad"), 1)])
def test_a_passing_fault_is_retried_and_bad_input_is_not(workspace, config, monkeypatch, error, tries):
    cluster, calls = tasks.partition.cluster_points, []

    def fail_once(*arguments):
        calls.append(time.monotonic())
        if len(calls) == 1:
            raise error
        return cluster(*arguments)

    monkeypatch.setattr(tasks.partition, "cluster_points", fail_once)
    config |= {"partition": config["partition"] | {"k": [2]}, "compute": {"retry_seconds": 1}}
    with pytest.raises(InputError, match="bad") if tries == 1 else nullcontext():
        rebuilt(workspace, config, "partition")
    assert len(calls) == tries and calls[-1] - calls[0] >= tries - 1


def test_a_truncated_shard_is_rebuilt_and_a_flipped_bit_is_named(workspace, config):
    cut, flipped = sorted(workspace.glob("artifacts/shards/*/states.parquet"))[:2]
    whole = [cut.read_bytes(), flipped.read_bytes()]
    cut.write_bytes(whole[0][:1000])
    flipped.write_bytes(whole[1][:1000] + bytes([whole[1][1000] ^ 1]) + whole[1][1001:])
    config["representations"], before = ["attention"], written(workspace)
    with pytest.raises(InputError, match=f"{flipped.parent.name} is not as it was written. Run again"):
        rebuilt(workspace, config, "partition")
    rebuilt(workspace, config, "partition")
    assert [cut.read_bytes(), flipped.read_bytes()] == whole
    assert sum(name.startswith("shards/") for name, _ in written(workspace) - before) == 2


def test_too_little_space_stops_a_dump_before_it_starts(workspace, config, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10_000))
    before = written(workspace)
    with pytest.raises(InputError, match=r"hidden states need 0\.00\d+ GB more.*1e-05 GB free.*gc"):
        rebuilt(workspace, config | {"layers": [0]}, "partition")
    assert stages_built(workspace, before) == {"states": 1, **OMISSIONS}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_leaves_no_half_artifact(first, workspace, config, monkeypatch):
    shutil.rmtree(workspace / "artifacts/partition")
    write, full = pq.write_table, Path("/dev/full").open("wb", 0)  # noqa: SIM115
    with full, monkeypatch.context() as patch, pytest.raises(InputError, match=r"is full\. Free some space"):
        patch.setattr(pq, "write_table", lambda table, path, **options: write(table, full))
        rebuilt(workspace, config)
    assert rebuilt(workspace, config) == {"partition": 1}
    assert values(workspace, RESULTS) == values(first, RESULTS)


def test_gc_shows_then_removes_what_no_latest_execution_needs(cli, workspace, config):
    config["partition"]["k"] = [2]
    rebuilt(workspace, config)
    (workspace / "scratch/left").mkdir()
    (workspace / "scratch/left/half").write_bytes(bytes(3_000_000))
    before, results = written(workspace), values(workspace, RESULTS)
    assert "would free 3." in cli("gc", "--workspace", workspace)
    assert written(workspace) == before

    cli("gc", "--workspace", workspace, "--delete")
    gone = Counter(name.split("/")[0] for name, _ in before - written(workspace))
    assert (gone, list((workspace / "scratch").iterdir())) == ({"partition": 1, "head": 1, **EXPERTS}, [])
    cli("gc", "--workspace", workspace, "--delete", "--states")
    assert not list(workspace.glob("artifacts/shards/*"))
    assert (rebuilt(workspace, config), values(workspace, RESULTS)) == ({}, results)


def test_gc_spares_a_running_execution_and_what_a_stopped_one_has_finished(
    cli, workspace, config, monkeypatch
):
    train = tasks.adapters.train_adapter

    def stop_at_last(*arguments, label, slot, **options):
        if label.endswith("c2"):
            with pytest.raises(InputError, match="'small' is running"):
                cli("gc", "--workspace", workspace, "--delete")
            slot.write(b"half trained")
            raise KeyboardInterrupt
        return train(*arguments, label=label, slot=slot, **options)

    config["experts"]["steps"] = 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks.adapters, "train_adapter", stop_at_last)
        rebuilt(workspace, config)
    cli("gc", "--workspace", workspace, "--delete")
    assert len(list(workspace.glob("checkpoints/*"))) == 1
    assert values(workspace, "SELECT count(seconds) FROM tasks WHERE stage = 'adapter'") == [(2,)]
    (checkpoint,) = workspace.glob("checkpoints/*")
    checkpoint.write_bytes(b"")
    assert rebuilt(workspace, config) == EXPERTS | {"adapter": 1}
    assert not list(workspace.glob("checkpoints/*"))


def test_gc_does_not_guess_what_a_damaged_record_needs(cli, workspace):
    next(workspace.glob("runs/*/0000.json")).write_text("")
    with pytest.raises(InputError, match="what it needs is unknown"):
        cli("gc", "--workspace", workspace, "--delete")


def test_a_run_records_where_its_results_come_from(first, config):
    assert values(first, "SELECT seed FROM runs") == [(0,)]
    assert values(first, "SELECT version FROM packages WHERE package = 'torch'") == [(version("torch"),)]
    assert values(first, "SELECT role, model, left(revision, 7) FROM models") == [
        ("backbone", config["backbone"]["model"], "sha256:")
    ]
    costs = values(
        first,
        "SELECT task, seconds > 0, peak_memory_mb BETWEEN 100 AND 10000 FROM tasks WHERE stage = 'adapter'",
    )
    assert sorted(costs) == [(f"lora funnel L1 plugin c{cluster}", True, True) for cluster in range(3)]


def test_the_ui_gets_a_tasks_progress_loss_and_pace(workspace, config, monkeypatch):
    monkeypatch.setattr("tasks.watching.REPORT_SECONDS", 0)
    config["experts"]["steps"] = 3
    rebuilt(workspace, config | {"name": "watched"})
    APILogHandler().flush()
    with get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": ["watched"]}))
        logs = "\n".join(log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]})))
        bars = client.read_artifacts(
            artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}, type={"any_": ["progress"]})
        )
    assert re.search(r"plugin c1: +67% 2/3 .*step.*loss=\d", logs)
    assert re.search(r"plugin c1: loss \d.* examples a second", logs)
    assert {bar.description: bar.data for bar in bars}["lora funnel L1 plugin c1"] == 100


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
