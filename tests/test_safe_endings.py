"""A run that is interrupted, or whose last step fails, loses nothing. Only the public interface is used."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from studies import small_config, values, written

from flows.config import StudyConfig
from flows.export import export
from flows.study import study
from flows.train import train
from router_core import InputError, Router


@pytest.fixture
def old(bundle, tmp_path):
    """A Funnel bundle, which the tests replace with an average-pooled one."""
    return shutil.copytree(bundle(), tmp_path / "bundle")


def replace(old, trained):
    export(old, str(trained), representation="average", regime="plugin")


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("renames", "kept"), [(1, "old"), (2, "new")])
def test_ctrl_c_after_either_rename_leaves_a_whole_bundle(trained, old, monkeypatch, renames, kept):
    rename, done = Path.rename, []

    def interrupted(path, target):
        done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt
        return done[-1]

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace(old, trained)
    assert Router.load(old).generate("hello")
    assert (old / "funnel.safetensors").exists() == (kept == "old")
    assert list(old.parent.iterdir()) == [old]


def test_a_second_ctrl_c_keeps_the_old_bundle_and_loading_says_where(trained, old, monkeypatch):
    rename = Path.rename

    def interrupted(path, target):
        if Path(target) == old:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupted)
        replace(old, trained)
    with pytest.raises(InputError, match="Move the previous bundle back from") as caught:
        Router.load(old)
    Path(str(caught.value).rpartition(" from ")[2].removesuffix(".")).rename(old)
    assert (old / "funnel.safetensors").exists() and Router.load(old).generate("hello")


def test_a_full_disk_at_out_is_named_and_keeps_the_old_bundle(trained, old, monkeypatch):
    before = (old / "bundle.json").read_text()
    monkeypatch.setattr(shutil, "copyfile", no_space)
    with pytest.raises(InputError, match=f"Cannot write '{old}': No space left"):
        replace(old, trained)
    assert (old / "bundle.json").read_text() == before and list(old.parent.iterdir()) == [old]


def test_train_blames_a_full_disk_at_out_on_out_and_a_rerun_trains_nothing(tiny, tmp_path, monkeypatch):
    arguments = (
        StudyConfig.parse(small_config(tmp_path, tiny("llama"))),
        str(tmp_path / "out"),
        str(tmp_path / "w"),
    )
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"Cannot write '.*out': No space left"),
    ):
        patch.setattr(shutil, "copyfile", no_space)
        train(*arguments)
    before = written(tmp_path / "w")
    train(*arguments)
    assert written(tmp_path / "w") == before and len(Router.load(tmp_path / "out").experts) == 3


@pytest.mark.real_run
def test_a_report_that_cannot_be_drawn_does_not_fail_the_run(tiny, tmp_path, monkeypatch, caplog):
    def broken(*_, **__):
        raise RuntimeError("no canvas")

    monkeypatch.setattr("altair.Chart.mark_circle", broken)
    config = StudyConfig.parse(small_config(tmp_path, tiny("llama")))
    run_id = train(config, str(tmp_path / "bundle"), str(tmp_path / "w"))
    assert values(tmp_path / "w", "SELECT state FROM runs") == [("completed",)]
    assert len(Router.load(tmp_path / "bundle").experts) == 3
    assert f"(RuntimeError: no canvas). Try `funnel-router report --run {run_id}`" in caplog.text


@pytest.mark.parametrize(("failing", "missing"), [(2, "c1"), (4, "multi_task")])
def test_export_after_a_failed_adapter_names_it(tiny, tmp_path, monkeypatch, failing, missing):
    from peft import PeftModel

    save, calls = PeftModel.save_pretrained, []

    def fail_once(*arguments, **options):
        calls.append(None)
        if len(calls) == failing:
            raise RuntimeError("pre-empted")
        return save(*arguments, **options)

    config = small_config(tmp_path, tiny("llama"), compute={"retries": 0}, routing={"fallback": "multi_task"})
    monkeypatch.setattr(PeftModel, "save_pretrained", fail_once)
    with pytest.raises(RuntimeError, match="pre-empted"):
        study(StudyConfig.parse(config), str(tmp_path / "w"))
    with pytest.raises(InputError, match=rf"not finished training {missing} \(its state is failed\)"):
        export(tmp_path / "bundle", str(tmp_path / "w"))
    assert not (tmp_path / "bundle").exists()


def test_export_refuses_experts_whose_clusters_were_rebuilt_differently(tiny, tmp_path, monkeypatch):
    from sklearn.cluster import KMeans

    config, workspace, predict = small_config(tmp_path, tiny("llama")), tmp_path / "w", KMeans.predict
    study(StudyConfig.parse(config), str(workspace))
    shutil.rmtree(workspace / "artifacts/partition")
    monkeypatch.setattr(KMeans, "predict", lambda *arguments: (predict(*arguments) + 1) % 3)
    study(StudyConfig.parse(config | {"name": "other"}), str(workspace), "partition")
    with pytest.raises(InputError, match=r"partition/\w+ was rebuilt after artifacts/adapter"):
        export(tmp_path / "bundle", str(workspace), run="small")
