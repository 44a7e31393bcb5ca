import shutil

import pytest
from studies import shared_config

from flows.commands.launching import train_bundle
from flows.config import TrainConfig
from storage.runs import all_runs
from storage.workspace import Workspace


@pytest.mark.real_run
def test_train_records_a_run_only_if_something_has_changed(shared, tiny, tmp_path, caplog):
    workspace, out = shutil.copytree(shared / "workspace", tmp_path / "workspace"), tmp_path / "bundle"
    config = shared_config(tiny)

    def train(examples=0, rerun=False):
        return train_bundle(TrainConfig.parse(config), str(out), str(workspace), examples, rerun)

    first = train()
    caplog.clear()
    assert train() == first and len(all_runs(Workspace.open(str(workspace)))) == 2
    assert "rows truncated" in caplog.text and "Nothing has changed" in caplog.text
    assert train(rerun=True) != first


@pytest.mark.parametrize("change", ["none", "setting", "rows", "examples", "bundle", "artifact", "packages"])
def test_each_kind_of_change_is_noticed(shared, tiny, change, monkeypatch, tmp_path):
    from flows import unchanged
    from flows.train import plan_training

    config, out = shared_config(tiny), shared / "bundle"
    workspace = shutil.copytree(shared / "workspace", tmp_path / "workspace")
    if change == "setting":
        config["routing"]["fallback"] = "base"
    elif change == "rows":
        config["sources"][0]["limit"] = 599
    elif change == "bundle":
        other = shutil.copytree(out, tmp_path / "other")
        (other / "head.safetensors").write_bytes(b"")
        opened = unchanged.Bundle.open
        monkeypatch.setattr(unchanged.Bundle, "open", lambda _: opened(other))
    elif change == "artifact":
        next(workspace.glob("artifacts/scores/*/scores.parquet")).write_bytes(b"")
    elif change == "packages":
        monkeypatch.setattr(unchanged, "installed_packages", dict)
    plan = plan_training(TrainConfig.parse(config), str(out), str(workspace))
    found = unchanged.unchanged_run(plan, str(out), str(workspace), int(change == "examples"))
    assert bool(found) == (change == "none")
