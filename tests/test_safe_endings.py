"""A run that is interrupted, or whose last step fails, loses nothing. Only the public interface is used."""

import errno
import os
import shutil

import pytest
from studies import small_config, values, written

from flows.config import StudyConfig
from flows.export import export
from flows.study import study
from flows.train import train
from router_core import InputError, Router


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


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
        patch.setattr("tasks.stages.bundle.write_whole", no_space)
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


@pytest.mark.parametrize(
    ("failing", "missing"), [(2, "c1"), pytest.param(4, "multi_task", marks=pytest.mark.long)]
)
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
