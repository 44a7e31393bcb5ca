"""Poolers, scorers and clustering methods from outside the package."""

import json
import re
import shutil
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.metrics import adjusted_rand_score
from studies import rows, small_config, stages_built, values, write_report, written
from tiny import DEMO_ROWS, backbone_of, reference_model, write_jsonl

from flows.config import StudyConfig
from flows.export import export
from flows.study import study
from flows.train import train
from router_core import InputError, Router, Sample
from router_core.extensions import find_extension
from router_core.partition.clusters import cluster_points
from router_core.pooling.poolers import POOLERS

CODE = """
import torch
from sklearn.cluster import AgglomerativeClustering

def max_pool(states, mask):
    return states.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)

def most_attended(states, mask, attention):
    return states[range(len(states)), attention.argmax(dim=1)]

class Ridge:
    @staticmethod
    def fit(examples, seed):
        x, y = map(torch.stack, zip(*((states.mean(dim=0), target) for states, target in examples)))
        return {"weight": torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ y)}

    def __init__(self, weights):
        self.weight = weights["weight"]

    def __call__(self, states, mask):
        return states.sum(dim=1) / mask.sum(dim=1, keepdim=True) @ self.weight

def ward(points, k, seed):
    return AgglomerativeClustering(k).fit_predict(points)

def length(sample, answer):
    return len(answer) + len(sample.question) / 1000

def per_token(states, mask):
    return states

def infinite(states, mask):
    return states[:, 0] / 0

def broken(sample, answer):
    return sample.metadata["absent"]

def noisy(points, k, seed):
    return [-1, *(n % k for n in range(len(points) - 1))]

class Unfitted:
    pass

def average(states, mask):
    return states[:, 0]
"""


@pytest.fixture
def mine(tmp_path):
    """The user's file. Importing it extends `sys.modules`."""
    (tmp_path / "mine.py").write_text(CODE)
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


def vectors_of(workspace, name):
    for manifest in workspace.glob("artifacts/vectors/*/manifest.json"):
        if json.loads(manifest.read_text())["arguments"].get("representation", "").startswith(name):
            table = pq.read_table(manifest.with_name("vectors.parquet")).to_pydict()
            return dict(zip(table["sample_id"], map(np.array, table["vector"]), strict=True))
    raise AssertionError(name)


def test_a_study_runs_with_a_users_pooler_scorer_and_clustering_method(cli, mine, tiny, tmp_path):
    config = small_config(tmp_path, tiny("llama"), encoder={"model": tiny("xlm_roberta")})
    config |= {
        "representations": ["mine.py:max_pool", "mine.py:Ridge", "average"],
        "scorer": "mine.py:length",
    }
    config["partition"]["method"] = "mine.py:ward"
    config["experts"] |= {"representations": ["mine.py:max_pool"], "baselines": ["base"]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    workspace = tmp_path / "w"
    printed = cli("study", tmp_path / "c.yaml", "--workspace", workspace)
    assert "Experts (3)" in printed and "max_pool" in printed and "Ridge" in printed
    write_report(workspace)
    assert "the base model: length" in (workspace / "report.html").read_text()

    members = rows(
        workspace, "FROM assignments JOIN samples USING (run, sample_id) WHERE representation = 'max_pool'"
    )
    vectors, model = vectors_of(workspace, "max_pool"), reference_model(tiny("llama"))
    for row in members[:5]:
        prompt = backbone_of(tiny("llama")).prompter.question(
            Sample(row["question"], "", choices=row["choices"])
        )
        states = model(torch.tensor([prompt.ids]), output_hidden_states=True).hidden_states[2][0, prompt.span]
        np.testing.assert_allclose(vectors[row["sample_id"]], states.amax(dim=0).detach(), atol=1e-3)

    fitted = [row for row in members if row["split"] == "train"]
    points = np.stack([vectors[row["sample_id"]] for row in fitted])
    expected = fcluster(ward(points / np.linalg.norm(points, axis=1, keepdims=True)), 3, "maxclust")
    assert adjusted_rand_score(expected, [row["cluster"] for row in fitted]) == 1

    scored = rows(
        workspace, "SELECT scorer, score, a.answer, question FROM answers a JOIN samples USING (sample_id)"
    )
    assert len(scored) > 20
    for row in scored:
        assert (row["scorer"], row["score"]) == ("length", len(row["answer"]) + len(row["question"]) / 1000)

    with pytest.raises(InputError, match="Only a built-in pooler can go into a bundle"):
        export(tmp_path / "bundle", str(workspace))


def test_moving_a_users_code_rebuilds_nothing_and_editing_it_only_what_uses_it(mine, tiny, tmp_path):
    def run(file):
        before = written(tmp_path / "w")
        config = small_config(tmp_path, tiny("llama"), representations=["average"], scorer=f"{file}:length")
        study(StudyConfig.parse(config), str(tmp_path / "w"))
        return stages_built(tmp_path / "w", before), values(tmp_path / "w", "SELECT max(score) FROM answers")[
            0
        ][0]

    _, longest = run(mine)
    moved = shutil.move(mine, tmp_path / "moved.py")
    assert run(moved) == ({}, longest)
    moved.write_text(CODE.replace("return len(answer)", "return 100 + len(answer)"))
    assert run(moved) == ({"scores": 1}, pytest.approx(100 + longest))


def test_a_module_that_is_edited_between_two_runs_in_one_process_is_reloaded(mine, monkeypatch):
    monkeypatch.chdir(mine.parent)
    before = find_extension("scorer", "mine:length", {})
    mine.write_text(CODE.replace("return len(answer)", "return 100 + len(answer)"))
    after = find_extension("scorer", "mine:length", {})
    assert before.identity != after.identity
    assert [found.load()(Sample("", ""), "abc") for found in (before, after)] == [3, 103]


def test_train_and_evaluate_take_a_scorer_from_a_module_in_the_current_folder(
    cli, mine, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = write_jsonl(tmp_path / "data.jsonl", DEMO_ROWS[::7])
    settings = [
        "representations=average",
        "partition={k: 2, reducer: none}",
        "experts={steps: 1, ship: experts}",
    ]
    flags = [
        f"--set={setting}"
        for setting in (*settings, "backbone.max_answer_tokens=4", "backbone.max_cut_rows=1")
    ]
    said = cli("train", data, "--model", tiny("llama"), "--out", "bundle", "--scorer", "mine:length", *flags)
    assert "one adapter: length" in said
    assert re.search(r"data .* call .* length", said) and "Scores by language" in said

    test = rows(tmp_path / "workspace", "SELECT question, answer FROM samples WHERE split = 'test'")
    flags = ["--scorer", "mine:length", "--format", "json"]
    overall = json.loads(cli("evaluate", "bundle", write_jsonl(tmp_path / "test.jsonl", test), *flags))[0]
    in_training = "SELECT scorer, score FROM scores WHERE system = 'routed' AND source = 'overall'"
    assert values(tmp_path / "workspace", in_training) == [("length", pytest.approx(overall["score"]))]

    test = rows(tmp_path / "workspace", "SELECT question, answer, language FROM samples WHERE split = 'test'")
    file = write_jsonl(tmp_path / "test.jsonl", test)
    by_language = json.loads(cli("evaluate", "bundle", file, "--by=language", *flags))[1:]
    in_training = "SELECT language, n, score FROM language_scores WHERE system = 'routed' ORDER BY language"
    assert values(tmp_path / "workspace", in_training) == [
        (row["language"], row["n"], pytest.approx(row["score"])) for row in by_language
    ]
    automatic = json.loads(cli("evaluate", "bundle", file, "--format=json"))
    assert [row["scorer"] for row in automatic if row["expert"] == "overall"] == ["call", "endpoint"]


@pytest.mark.parametrize("name", ["Ridge", "most_attended"])
def test_one_line_in_the_table_makes_a_pooler_servable(mine, tiny, tmp_path, monkeypatch, name):
    sys.path.append(str(tmp_path))
    monkeypatch.setitem(POOLERS, name.lower(), f"mine:{name}")
    config = small_config(tmp_path, tiny("llama"), representations=[name.lower()])
    config["encoder"] = {"model": tiny("xlm_roberta")}
    train(StudyConfig.parse(config), str(tmp_path / "bundle"), str(tmp_path / "w"))

    routed = "FROM routes JOIN samples USING (sample_id) WHERE source = 'calls' AND confidence > 0.7"
    expected = dict(values(tmp_path / "w", f"SELECT question, 'c' || cluster {routed} AND NOT fallback"))
    replies = Router.load(tmp_path / "bundle").generate(list(expected), max_new_tokens=1)
    assert [reply.route.expert_id for reply in replies] == list(expected.values())
    assert len(set(expected.values())) > 1


@pytest.mark.parametrize(
    ("changes", "message", "early"),
    [
        ({"scorer": "{}:broken"}, r"broken raised KeyError: 'absent' \(.*mine.py, line \d+\)", True),
        ({"scorer": "{}:absent"}, "has no function 'absent'", True),
        ({"scorer": "no_such_module:f"}, "Cannot load the scorer .*No module named", True),
        ({"scorer": "choice"}, "scores only rows of the format mcq", True),
        ({"scorer": "chrf", "judge": {"launch": True}}, "Set only one of them", True),
        ({"representations": "{}:Unfitted"}, "needs a static method fit", True),
        ({"representations": "{}:average"}, "'average' is already taken", True),
        ({"partition": {"method": "dbscan"}}, "must be 'kmeans', module:function", True),
        ({"representations": "{}:per_token"}, r"must return a tensor of shape \[\d+, width\]", False),
        ({"representations": "{}:infinite"}, "a finite vector", False),
        ({"partition": {"method": "{}:noisy", "k": 2, "reducer": "none"}}, r"It gave \[-1, 0, 1\]", False),
    ],
)
def test_faulty_code_gets_one_message(mine, tiny, tmp_path, changes, message, early):
    changes = json.loads(json.dumps(changes).replace("{}:", f"{mine}:"))
    config = small_config(tmp_path, tiny("llama"), representations=["average"]) | changes
    with pytest.raises(InputError, match=message):
        study(StudyConfig.parse(config), str(tmp_path / "w"))
    assert (tmp_path / "w").exists() != early


def test_a_bundle_never_imports_code_that_it_names(mine, bundle, tmp_path):
    mine.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    manifest = shutil.copytree(bundle("average"), tmp_path / "bundle") / "bundle.json"
    manifest.write_text(manifest.read_text().replace('"average"', json.dumps(f"{mine}:max_pool")))
    with pytest.raises(InputError, match="has no pooler"):
        Router.load(manifest.parent)
    assert not (tmp_path / "ran").exists()


def test_held_out_points_go_to_the_nearest_mean_of_a_method_without_predict(mine):
    points, train = np.array([[0.0], [1], [10], [11], [5.4], [5.6], [100]]), np.arange(7) < 4
    centroids, clusters = cluster_points(points, train, 2, 0, find_extension("method", f"{mine}:ward", {}))
    assert centroids[clusters, 0].tolist() == [0.5, 0.5, 10.5, 10.5, 0.5, 10.5, 10.5]
