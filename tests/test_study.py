"""One whole study, seen through SQL."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from sklearn.metrics import adjusted_rand_score
from studies import rows, small_config, values
from tiny import backbone_of, reference_model

from flows.config import StudyConfig
from flows.study import study
from router_core import Sample

pytestmark = pytest.mark.real_run
PARTITION = "run partition_id representation layer k seed reducer"
COLUMNS = {
    "runs": "run run_id started state config",
    "samples": "run sample_id source split language format topic question answer",
    "partitions": PARTITION,
    "assignments": f"{PARTITION} sample_id cluster",
    "ari": f"{PARTITION} split against ari",
    "purity": f"{PARTITION} split cluster size topic purity languages",
    "answers": "run system partition_id regime sample_id expert answer scorer score",
    "scores": "run system partition_id representation layer k regime source scorer n score ci_low ci_high",
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("study")
    config = small_config(
        folder,
        tiny("llama"),
        representations=["average", "attention", "funnel", "encoder"],
        layers=[0, 2],
        encoder={"model": tiny("xlm_roberta")},
        partition={"k": [2], "reducer": "none"},
        experts={
            "recipe": "independent",
            "steps": 2,
            "learning_rate": 0.05,
            "representations": ["funnel", "encoder"],
            "regimes": ["plugin", "all_layers"],
            "baselines": ["base", "majority", "by_source", "multi_task", "multi_task_equal_compute"],
        },
    )
    quiz = folder / "quiz.jsonl"  # most open questions get prose for answers, which chrF scores
    quiz.write_text(
        re.sub(
            r'"answer": "(\d\d)"', r'"answer": "Count on: \1 comes next, as you will see"', quiz.read_text()
        )
    )
    study(StudyConfig.parse(config), str(folder / "workspace"))
    return folder / "workspace"


@pytest.mark.parametrize("view", COLUMNS)
def test_each_view_has_rows_and_its_promised_columns(workspace, view):
    assert set(COLUMNS[view].split()) <= rows(workspace, f"FROM {view}")[0].keys()


def test_the_run_records_its_state_and_resolved_config(workspace):
    ((state, config),) = values(workspace, "SELECT state, config FROM runs")
    assert state == "completed"
    assert json.loads(config)["backbone"]["revision"].startswith("sha256:")


def test_every_partition_assigns_every_sample(workspace):
    cells = [(name, layer) for name in ("average", "attention", "funnel") for layer in (0, 2)]
    sizes = values(workspace, "SELECT representation, layer, count(*) FROM assignments GROUP BY ALL")
    assert set(sizes) == {(*cell, 208) for cell in [*cells, ("encoder", None)]}


def test_sql_ari_equals_scikit_learn(workspace):
    members = rows(workspace, "FROM assignments JOIN samples USING (run, sample_id)")
    found = rows(workspace, "FROM ari")
    assert len(found) == 7 * 3 * 4
    assert max(row["ari"] for row in found) > 0.3
    for row in found:
        own = [m for m in members if (m["partition_id"], m["split"]) == (row["partition_id"], row["split"])]
        expected = adjusted_rand_score([m[row["against"]] for m in own], [m["cluster"] for m in own])
        assert row["ari"] == pytest.approx(expected, abs=1e-12)


def test_sql_purity_equals_a_count(workspace):
    members = rows(workspace, "FROM assignments JOIN samples USING (run, sample_id)")
    majorities = Counter()
    for row in rows(workspace, "FROM purity"):
        own = [m for m in members if all(m[key] == row[key] for key in ("partition_id", "split", "cluster"))]
        topics = Counter(m["topic"] for m in own)
        assert (row["size"], row["languages"]) == (len(own), len({m["language"] for m in own}))
        assert row["purity"] == topics[row["topic"]] / len(own) == max(topics.values()) / len(own)
        majorities[row["partition_id"], row["split"]] += max(topics.values())
    whole = values(workspace, "SELECT partition_id, split, purity * size FROM partition_purity")
    assert {(name, split): count for name, split, count in whole} == pytest.approx(majorities)


def test_adapters_share_their_steps_and_adapt_the_same_blocks_as_the_routed_experts(workspace):
    found = values(
        workspace,
        "SELECT coalesce(representation, system), regime, layer, first_block, steps, count(*) "
        "FROM adapters GROUP BY ALL",
    )
    budgets = {
        "encoder": (2, 2),
        "by_source": (2, 2),
        "multi_task": (2, 1),
        "multi_task_equal_compute": (4, 1),
    }
    places = [("plugin", 0, 1), ("plugin", 2, 3), ("all_layers", None, 0)]
    expected = {(name, *place, *budget) for name, budget in budgets.items() for place in places}
    expected |= {
        ("funnel", *place, 2, 2) for place in [*places[:2], ("all_layers", 0, 0), ("all_layers", 2, 0)]
    }
    assert set(found) == expected
    assert values(
        workspace, "SELECT DISTINCT validation_loss > 0 FROM adapters WHERE validation_rows > 0"
    ) == [(True,)]


def test_an_expert_trains_on_its_clusters_training_rows(workspace):
    trained = values(
        workspace, "SELECT partition_id, expert, train_rows FROM adapters WHERE system = 'routed'"
    )
    sizes = values(workspace, "SELECT partition_id, 'c' || cluster, size FROM purity WHERE split = 'train'")
    assert trained and set(trained) <= set(sizes)


def test_each_answer_comes_from_the_adapter_of_its_cluster(workspace, tiny):
    found = rows(
        workspace,
        """SELECT a.answer, a.expert, cluster, path, question FROM answers a
           JOIN assignments USING (partition_id, sample_id) JOIN samples USING (sample_id)
           JOIN adapters USING (partition_id, regime, expert)
           WHERE a.representation = 'funnel' AND a.layer = 0 AND regime = 'plugin' AND format != 'mcq'
           QUALIFY row_number() OVER (PARTITION BY cluster ORDER BY sample_id) <= 2""",
    )
    assert {(row["expert"], row["cluster"]) for row in found} == {("c0", 0), ("c1", 1)}
    prompter = backbone_of(tiny("llama")).prompter
    for row in found:
        model = PeftModel.from_pretrained(reference_model(tiny("llama")), workspace / row["path"])
        ids = torch.tensor([prompter.question(Sample(row["question"], "")).ids])
        output = model.generate(input_ids=ids, max_new_tokens=4, eos_token_id=[2, prompter.end_of_turn])
        assert row["answer"] == prompter.tokenizer.decode(output[0, ids.shape[1] :], True).strip()


def test_scores_are_means_of_test_answers_and_never_mix_chrf_with_accuracy(workspace):
    answers = rows(workspace, "SELECT a.*, source, split FROM answers a JOIN samples USING (run, sample_id)")
    scores = rows(workspace, "FROM scores")
    assert {answer["split"] for answer in answers} == {"test"}
    assert {row["scorer"] for row in scores} == {"call", "endpoint", "choice", "chrf", "accuracy"}
    assert {row["source"] for row in scores} == {"calls", "quiz", "overall"}
    assert {row["score"] for row in scores if (row["system"], row["scorer"]) == ("majority", "choice")} == {1}
    same = ("system", "partition_id", "layer", "k", "regime")
    for row in (row for row in scores if row["scorer"] != "endpoint"):  # no row has it as its main score
        own = [
            answer["score"]
            for answer in answers
            if all(answer[key] == row[key] for key in same)
            and row["source"] in ("overall", answer["source"])
            and answer["scorer"] in (["call", "choice"] if row["scorer"] == "accuracy" else [row["scorer"]])
        ]
        assert (row["n"], row["score"]) == (len(own), pytest.approx(np.mean(own)))
        assert row["ci_low"] - 1e-9 <= row["score"] <= row["ci_high"] + 1e-9


def test_funnel_curves_cover_training_and_validation(workspace):
    found = values(
        workspace, "SELECT layer, epoch, split FROM funnel_curves WHERE loss > 0 AND abs(cosine) <= 1"
    )
    assert set(found) == {(layer, e, s) for layer in (0, 2) for e in (1, 2) for s in ("train", "validation")}


def test_artifacts_hold_no_pickle_and_shards_are_bounded(workspace):
    assert {path.suffix for path in workspace.glob("artifacts/*/*/*") if path.stat().st_size} == {
        ".parquet",
        ".safetensors",
        ".json",
    }
    results = [json.loads(path.read_text()) for path in (workspace / "prefect").iterdir()]
    assert {result["metadata"]["serializer"]["type"] for result in results} == {"json"}
    shards = list(workspace.glob("artifacts/shards/*/*.parquet"))
    assert len(shards) > 12
    assert max(shard.stat().st_size for shard in shards) < 0.12e6
    assert sum(pq.read_metadata(shard).num_rows for shard in shards) == 2 * 208


def test_each_answer_that_is_cut_is_listed_with_its_file_and_line(workspace, tiny):
    prompter, lines = (
        backbone_of(tiny("llama")).prompter,
        (workspace.parent / "calls.jsonl").read_text().splitlines(),
    )
    long = {
        f"line {n}": row["answer"]
        for n, row in enumerate(map(json.loads, lines), 1)
        if len(prompter.encode_text(row["answer"])) >= 4
    }
    listed = values(
        workspace,
        "SELECT place, answer FROM omissions JOIN samples USING (run, sample_id) "
        "WHERE file = 'calls.jsonl' AND kind = 'truncated' AND reason LIKE '%max_answer_tokens%'",
    )
    assert dict(listed) == long and 0 < len(long) <= len(rows(workspace, "FROM omissions")) < 208
