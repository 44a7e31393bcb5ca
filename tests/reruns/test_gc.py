"""What `gc` removes, and what it spares."""

from collections import Counter

import pytest
from rerun import EXPERTS, RESULTS, rebuilt
from studies import values, written

import tasks.stages.adapter_step
from router_core import InputError
from storage.workspace import SCRATCH_PREFIX


def test_gc_shows_then_removes_what_no_latest_execution_needs(cli, workspace, config):
    config["partition"]["k"] = [2]
    rebuilt(workspace, config)
    (left := workspace / f"scratch/{SCRATCH_PREFIX}left").mkdir()
    (left / "half").write_bytes(bytes(3_000_000))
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
    train = tasks.stages.adapter_step.train_adapter

    def stop_at_last(*arguments, label, store, **options):
        if label.endswith("c2"):
            with pytest.raises(InputError, match="'small' is running"):
                cli("gc", "--workspace", workspace, "--delete")
            store.write(b"half trained")
            raise KeyboardInterrupt
        return train(*arguments, label=label, store=store, **options)

    config["experts"]["steps"] = 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks.stages.adapter_step, "train_adapter", stop_at_last)
        rebuilt(workspace, config)
    cli("gc", "--workspace", workspace, "--delete")
    assert len(list(workspace.glob("checkpoints/*"))) == 1
    assert values(workspace, "SELECT count(seconds) FROM tasks WHERE stage = 'adapter'") == [(2,)]
    (checkpoint,) = workspace.glob("checkpoints/*")
    checkpoint.write_bytes(b"")
    assert rebuilt(workspace, config) == EXPERTS | {"adapter": 1}
    assert not list(workspace.glob("checkpoints/*"))


def test_a_study_that_stops_at_the_partition_hides_no_full_one(cli, workspace, config, tmp_path):
    rebuilt(workspace, config, "partition")
    cli("gc", "--workspace", workspace, "--delete")
    cli("export", "--workspace", workspace, "--out", tmp_path / "bundle")
    assert (tmp_path / "bundle/experts/c0").is_dir()
    assert rebuilt(workspace, config) == {}
