"""Training curves for TensorBoard, read back with TensorBoard's own reader."""

from types import SimpleNamespace

import pytest
from studies import shared_config, stages_built, values, written
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_branches import NO, YES, changed_blocks, train, train_trunk
from test_resume import CheckpointStore
from tiny import backbone_of

from flows.config import StudyConfig
from flows.study import study
from router_core.errors import InputError
from router_core.experts.training import Branching
from storage.workspace import Workspace
from tasks.engine.event_files import recording_curves

STEP = SimpleNamespace(label="lora a/b c0", key="0123456789")
RUN = "tensorboard/lora-a-b-c0-01234567"


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.fixture
def watched(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.experts.validation._MIN_INTERVAL", 2)

    def run(name, workspace=None, **options):
        with recording_curves(workspace or Workspace.create(str(tmp_path / name)), STEP):
            return train(backbone_of(tiny("llama")), tmp_path / f"{name}-out", YES, NO, 5, **options)

    return run


def test_curves_grow_while_training_runs_and_change_no_weight(watched, tiny, tmp_path):
    llama, seen = backbone_of(tiny("llama")), []
    train_trunk(llama, tmp_path / "trunk", dropout=0.3)
    options = {"first_block": 2, "branching": Branching(tmp_path / "trunk"), "keep_best": True}
    store = SimpleNamespace(read=lambda: None, write=lambda _: seen.append(curves(tmp_path / "a" / RUN)))
    losses = watched("a", store=store, **options)

    assert [len(found["loss/train"]) for found in seen] == [1, 2, 3, 4, 5]
    assert seen[-1]["loss/train"][-1] == (5, pytest.approx(losses.train_loss))
    assert [step for step, _ in seen[-1]["token_accuracy/validation"]] == [0, 2, 4, 5]
    assert dict(seen[-1]["loss/validation"])[5] != dict(seen[-1]["loss/validation"])[0]
    assert train(llama, tmp_path / "unwatched", YES, NO, 5, **options) == losses
    assert changed_blocks(tmp_path / "a-out", tmp_path / "unwatched") == set()


def test_a_resumed_run_has_each_point_once(watched, tmp_path):
    losses, store = watched("whole"), CheckpointStore(kill_at=3)
    with pytest.raises(KeyboardInterrupt):
        watched("killed", store=store)
    checkpoint = store.content
    for _ in range(2):  # the second attempt repeats steps that the first has reported
        watched("killed", store=CheckpointStore(content=checkpoint))
    assert curves(tmp_path / "killed" / RUN) == curves(tmp_path / "whole" / RUN)
    assert curves(tmp_path / "whole" / RUN)["loss/validation"][-1][1] == pytest.approx(losses.validation_loss)


def test_a_remote_workspace_gets_the_same_curves(watched, tmp_path):
    remote = Workspace.create(f"memory:/{tmp_path}")
    watched("remote", remote)
    watched("local")
    remote.fs.get(remote.path(RUN), str(tmp_path / "copy"), recursive=True)
    assert len(curves(tmp_path / "copy")["loss/train"]) == 5
    assert curves(tmp_path / "copy") == curves(tmp_path / "local" / RUN)


def small_study(tiny, **compute):
    config = shared_config(tiny) | {"representations": ["average"], "compute": compute}
    config["sources"][0]["limit"] = 120
    config["partition"]["k"] = [2]
    config["backbone"]["max_answer_tokens"] = 2
    config["experts"] |= {"total_steps": 9}
    return StudyConfig.parse(config)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=[pytest.mark.real_run, pytest.mark.long])])
def test_each_adapter_of_a_study_gets_curves_and_no_key_changes(tiny, tmp_path, workers):
    study(small_study(tiny, tensorboard=True, workers=workers), str(tmp_path))
    runs = {folder.name: curves(folder) for folder in (tmp_path / "tensorboard").iterdir()}
    trained = {name.split("/")[1][:8] for name, _ in written(tmp_path) if name.startswith("adapter/")}
    assert len(runs) == 4 and {name[-8:] for name in runs} == trained
    assert all(len(own["loss/validation"]) == 2 for own in runs.values())
    steps = {own["loss/train"][-1][0] for own in runs.values()}
    assert steps == {count for (count,) in values(tmp_path, "SELECT steps FROM adapters")}

    before = written(tmp_path)
    study(small_study(tiny), str(tmp_path))
    assert stages_built(tmp_path, before) == {}


def test_a_missing_extra_is_named_before_anything_is_built(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.errors.find_spec", lambda module: module != "tensorboard")
    with pytest.raises(InputError, match=r"compute.tensorboard needs tensorboard.*\[tensorboard\]"):
        study(small_study(tiny, tensorboard=True), str(tmp_path))
    assert written(tmp_path) == set()
