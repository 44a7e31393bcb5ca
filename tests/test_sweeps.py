"""Recipes, sweeps and `auto`, through the flow."""

import json
import random
import shutil
from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from studies import rows, small_config, stages_built, values, write_report, written
from tiny import DEMO_ROWS, write_jsonl

from flows.config import StudyConfig
from flows.config_file import load_config
from flows.planning.forecast import forecast
from flows.study import study
from router_core import InputError
from router_core.partition.selection import choose_k, choose_layer, neighbor_agreement, separation
from storage.garbage import collect
from storage.workspace import Workspace

ROWS = [row | {"group": None} for row in DEMO_ROWS[::3]]
AUTO = {"layers": "auto", "partition": {"k": "auto", "reducer": "none", "min_rows": 40}}


@pytest.fixture
def config(tmp_path, tiny):
    return small_config(
        tmp_path,
        tiny("llama"),
        sources=[{"path": str(write_jsonl(tmp_path / "rows.jsonl", ROWS))}],
        funnel={"width": 8, "epochs": 2},
        encoder={"model": tiny("xlm_roberta")},
    )


def run(config, workspace, until="partition"):
    before = written(workspace)
    study(StudyConfig.parse(config), str(workspace), until)
    return stages_built(workspace, before)


@pytest.mark.parametrize("recipe", ["distilled", pytest.param("encoder_free", marks=pytest.mark.long)])
def test_shuffling_the_topics_changes_no_assignment_and_no_choice(config, tmp_path, recipe):
    config |= AUTO | {"funnel": config["funnel"] | {"recipe": recipe}}
    if recipe == "encoder_free":
        config["encoder"] = {"model": str(tmp_path / "absent")}
    run(config, tmp_path / "true")
    topics = random.Random(0).sample([row["topic"] for row in ROWS], 320)
    write_jsonl(tmp_path / "rows.jsonl", [r | {"topic": t} for r, t in zip(ROWS, topics, strict=True)])
    run(config, tmp_path / "shuffled")

    def same(sql):
        true, shuffled = (values(tmp_path / name, f"{sql} ORDER BY ALL") for name in ("true", "shuffled"))
        return len(true) > 1 and true == shuffled

    assert same("SELECT sample_id, cluster FROM assignments") and same("FROM choices")
    assert not same("SELECT sample_id, topic FROM samples")


def test_auto_settles_one_cell_whose_experts_have_enough_rows(config, tmp_path, cli):
    config, workspace = config | AUTO, tmp_path / "workspace"
    assert len(forecast(StudyConfig.parse(config), str(workspace), None).unknown) == 2
    run(config, workspace, None)

    chosen = {s: int(v) for s, v in values(workspace, "SELECT setting, value FROM choices WHERE chosen")}
    assert values(workspace, "SELECT layer, k FROM partitions") == [(chosen["layer"], chosen["k"])]
    assert values(workspace, "SELECT value FROM choices WHERE setting = 'layer'") == [("0",), ("1",), ("2",)]
    sizes = [n for (n,) in values(workspace, "SELECT train_rows FROM adapters")]
    assert len(sizes) == chosen["k"] > 1 and min(sizes) >= 40
    recorded = json.loads(values(workspace, "SELECT config FROM runs")[0][0])
    assert (recorded["layers"], recorded["partition"]["k"]) == ([chosen["layer"]], [chosen["k"]])
    write_report(workspace)
    assert f"smallest cluster has {min(sizes)} training rows" in (workspace / "report.html").read_text()

    cli("export", "--workspace", workspace, "--out", tmp_path / "bundle")
    assert collect(Workspace.open(str(workspace)), states=False, delete=False) == []
    planned = forecast(StudyConfig.parse(config), str(workspace), None)
    assert (planned.unknown, planned.stages[-1]["to build"]) == ([], 0)


def test_a_sweep_reuses_what_lies_before_it_and_measures_stability(config, tmp_path, cli):
    config["representations"], workspace = ["funnel", "encoder"], tmp_path / "workspace"
    config["experts"]["representations"] = ["funnel"]
    run(config, workspace, None)
    cli("export", "--workspace", workspace, "--out", tmp_path / "alone")

    config["seeds"] = [0, 1, 2]
    assert run(config, workspace, None) == {"funnel": 2, "vectors": 2, "reduced": 4, "partition": 4}
    cli("export", "--workspace", workspace, "--out", tmp_path / "swept")
    assert len({(tmp_path / name / "bundle.json").read_text() for name in ("alone", "swept")}) == 1

    pinned = config | {"funnel": config["funnel"] | {"seed": 0}}
    assert run(pinned, shutil.copytree(workspace, tmp_path / "pinned"), None) == {
        "reduced": 2,
        "partition": 2,
    }
    config["partition"]["k"] = [3, 5]
    assert run(config, workspace) == {"omissions": 1, "partition": 6, "head": 2}

    members = rows(workspace, "FROM assignments JOIN samples USING (run, sample_id) ORDER BY sample_id")
    found = rows(workspace, "FROM sensitivity")
    assert len(found) == 2 * 2 * 3 and min(row["stability"] for row in found) < 0.9
    for row in found:
        own = [m for m in members if all(m[key] == row[key] for key in ("representation", "k", "split"))]
        seeds = [[m["cluster"] for m in own if m["seed"] == seed] for seed in (0, 1, 2)]
        assert row["stability"] == pytest.approx(
            np.mean([adjusted_rand_score(*p) for p in combinations(seeds, 2)])
        )
        assert row["seeds"] == 3 and row["purity_min"] - 1e-9 <= row["purity"] <= row["purity_max"] + 1e-9
    assert values(workspace, "SELECT DISTINCT seed FROM partitions WHERE NOT sweep") == [(0,)]
    assert any(
        path.endswith("sensitivity.svg")
        for path in cli("report", "--workspace", workspace, "--svg", tmp_path).split()
    )


def test_auto_k_is_chosen_on_the_first_layer_and_gives_every_layer_enough_rows(config, tmp_path):
    config |= AUTO | {"representations": ["average"]}

    def scores(name, layers):
        run(config | {"layers": layers}, tmp_path / name)
        return values(tmp_path / name, "SELECT value, score FROM choices ORDER BY ALL")

    assert scores("both", [2, 0]) == scores("first", [2]) != scores("last", [0])
    sizes = values(
        tmp_path / "both", "SELECT layer, min(size) FROM purity WHERE split = 'train' GROUP BY layer"
    )
    assert len(sizes) == 2 and all(size >= 40 for _, size in sizes)


def test_a_second_reducer_is_a_sweep_on_the_same_vectors(config, tmp_path):
    config["partition"]["reducer"] = ["none", "umap"]
    planned = forecast(StudyConfig.parse(config), str(tmp_path / "workspace"), None)
    stages = {row["stage"]: row["tasks"] for row in planned.stages}
    assert [stages[name] for name in ("funnel", "reduced", "partition", "head", "adapter")] == [1, 2, 2, 1, 3]


def test_auto_needs_validation_rows_and_layer_stands_for_layers(config, tmp_path):
    assert load_config("demo", ["layer=auto"]).layers == "auto"
    config["sources"][0]["limit"] = 60
    with pytest.raises(InputError, match=r"validation split, which has \d+ rows and needs 20"):
        run(config | AUTO, tmp_path / "workspace")


def test_k_is_the_best_silhouette_among_those_without_a_small_cluster():
    def chosen(min_rows):
        candidates = choose_k([1, 2, 3, 4], [None, 0.4, 0.6, 0.9], [100, 45, 30, 3], min_rows)
        return [candidate.value for candidate in candidates if candidate.chosen]

    assert [chosen(min_rows) for min_rows in (1, 25, 31, 46)] == [[4], [3], [2], [1]]
    truth = np.arange(60) % 3
    vectors = np.eye(6)[truth] + np.random.default_rng(0).normal(0, 0.1, (60, 6))
    assert separation(vectors, truth) > max(separation(vectors, c) for c in (truth % 2, np.arange(60) % 6))


def test_the_layer_is_the_lowest_that_is_not_clearly_worse():
    noise, targets = np.random.default_rng(0).normal, np.eye(4)[np.arange(400) % 4]

    def agreement(blur):
        vectors = targets + noise(0, blur, targets.shape)
        return neighbor_agreement(vectors[:300], targets[:300], vectors[300:], targets[300:])

    poor, good = agreement(2), agreement(0.4)
    barely_better = good + 0.001 + 0.1 * (-1) ** np.arange(100)
    assert [c.chosen for c in choose_layer({3: poor, 7: good, 11: barely_better})] == [False, True, False]
    assert [c.chosen for c in choose_layer({3: poor, 7: good, 11: good + 0.1})] == [False, False, True]
