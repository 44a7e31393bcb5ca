"""What a second run recomputes."""

import shutil

import pytest
from rerun import EXPERTS, FROM_STATES, OMISSIONS, PARTITION, RESULTS, rebuilt
from studies import rows, small_config, values
from tiny import save_model

import tasks.stages.partition.clusters
import tasks.stages.pooling.states


def test_a_moved_workspace_with_moved_data_recomputes_nothing(first, workspace, config):
    config["backbone"]["batch_tokens"] = 99
    config["experts"]["gradient_checkpointing"] = True
    assert rebuilt(workspace, config) == {}
    assert values(workspace, RESULTS) == values(first, RESULTS)
    counts = "SELECT (SELECT count(*) FROM {0}.runs), (SELECT count(*) FROM {0}.samples)"
    assert values(workspace, counts.format("main")) == [(1, 208)]
    assert values(workspace, counts.format("history")) == [(2, 416)]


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
    asked, read = set(), tasks.stages.pooling.states.read_states
    monkeypatch.setattr(
        tasks.stages.pooling.states, "read_states", lambda *a, **k: asked.add(tuple(a[2])) or read(*a, **k)
    )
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


def test_hidden_states_may_be_evicted_and_come_back_only_when_needed(workspace, config):
    shutil.rmtree(workspace / "artifacts/shards")
    assert rebuilt(workspace, config) == {}
    config["representations"] = ["funnel", "attention"]
    assert rebuilt(workspace, config, "partition") == {"shards": 1, **OMISSIONS, **PARTITION}


def test_adapters_do_not_outlive_a_partition_that_came_out_differently(workspace, config, monkeypatch):
    cluster = tasks.stages.partition.clusters.cluster_points
    monkeypatch.setattr(
        tasks.stages.partition.clusters,
        "cluster_points",
        lambda *a: (cluster(*a)[0], (cluster(*a)[1] + 1) % 3),
    )
    shutil.rmtree(workspace / "artifacts/partition")
    assert rebuilt(workspace, config) == {"partition": 1, "head": 1, **EXPERTS}


def test_an_encoder_backbone_runs_until_the_partition(tmp_path, tiny):
    config = small_config(tmp_path, tiny("xlm_roberta"), representations=["attention", "funnel"])
    assert rebuilt(tmp_path / "workspace", config, "partition")["partition"] == 2
    assert len(rows(tmp_path / "workspace", "FROM assignments")) == 2 * 208
