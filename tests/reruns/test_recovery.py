"""Damaged files, failing tasks and a full disk."""

import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from rerun import OMISSIONS, RESULTS, rebuilt
from studies import stages_built, values, written

import tasks.stages.adapter_step
import tasks.stages.partition.clusters
from router_core import InputError
from router_core.errors import TasksFailed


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


@pytest.mark.real_run
def test_a_torn_prefect_result_costs_nothing(workspace, config):
    rebuilt(workspace, config)
    for result in (workspace / "prefect").iterdir():
        result.write_text('{"meta')
    assert rebuilt(workspace, config) == {}


@pytest.mark.real_run
def test_one_failed_adapter_lets_the_others_finish_and_a_rerun_trains_only_it(workspace, config, monkeypatch):
    train, tries = tasks.stages.adapter_step.train_adapter, []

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
        patch.setattr(tasks.stages.adapter_step, "train_adapter", fail_first)
        rebuilt(workspace, config)
    assert len(tries) == 3
    assert values(workspace, "SELECT state, error LIKE '%plugin c0%' FROM runs") == [("failed", True)]
    assert values(workspace, "SELECT expert FROM adapters ORDER BY ALL") == [("c1",), ("c2",)]
    assert values(workspace, "SELECT DISTINCT system FROM scores") == [("base",)]
    assert values(workspace, "SELECT task FROM tasks WHERE state = 'failed'") == [
        ("lora funnel L1 plugin c0",)
    ]
    assert rebuilt(workspace, config) == {"adapter": 1, "answers": 1, "scores": 1}


@pytest.mark.real_run
@pytest.mark.parametrize(("error", "tries"), [(ConnectionError("reset"), 2), (InputError("bad"), 1)])
def test_a_passing_fault_is_retried_and_bad_input_is_not(workspace, config, monkeypatch, error, tries):
    cluster, calls = tasks.stages.partition.clusters.cluster_points, []

    def fail_once(*arguments):
        calls.append(time.monotonic())
        if len(calls) == 1:
            raise error
        return cluster(*arguments)

    monkeypatch.setattr(tasks.stages.partition.clusters, "cluster_points", fail_once)
    config |= {"partition": config["partition"] | {"k": [2]}, "compute": {"retry_seconds": 1}}
    with pytest.raises(InputError, match="bad") if tries == 1 else nullcontext():
        rebuilt(workspace, config, "partition")
    assert len(calls) == tries and calls[-1] - calls[0] >= tries - 1


def test_a_truncated_shard_is_rebuilt_and_a_flipped_bit_is_named(workspace, config):
    cut, flipped = sorted(workspace.glob("artifacts/shards/*/states.parquet"))[:2]
    whole = [cut.read_bytes(), flipped.read_bytes()]
    cut.write_bytes(whole[0][:1000])
    flipped.write_bytes(whole[1][:1000] + bytes([whole[1][1000] ^ 1]) + whole[1][1001:])
    config["funnel"]["epochs"], before = 1, written(workspace)
    with pytest.raises(
        InputError, match=f"{flipped.parent.name} does not match its recorded hash. Run again"
    ):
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
