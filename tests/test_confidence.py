"""`answer_confidence`: the fit, and its way from a run into a bundle and its replies."""

import math
import shutil

import numpy as np
import pytest
from studies import shared_config, values
from tiny import DEMO_ROWS, write_jsonl

from flows.config import TrainConfig
from flows.train import train
from router_core import Router
from router_core.bundle.confidence import Calibration, Evidence
from router_core.bundle.folder import Bundle
from storage.runs import all_runs
from storage.workspace import Workspace


def drawn(count, seed):
    """A model that is too sure of itself, and more so far from its data."""
    random = np.random.default_rng(seed)
    odds, distance = random.normal(3, 4, count), random.normal(10, 2, count)
    chance = 1 / (1 + np.exp(-(odds / 2 - 1 - (distance - 10) / 2)))
    evidence = [Evidence(-math.log1p(math.exp(-o)), d, 1.0) for o, d in zip(odds, distance, strict=True)]
    return evidence, random.random(count) < chance, chance


def fitted(count, seed=0):
    evidence, right, _ = drawn(count, seed)
    return Calibration.fit(evidence, right, [False] * count, ["c0"])


def test_it_finds_the_true_chance_and_its_thresholds_hold_on_new_answers():
    calibration, (evidence, right, chance) = fitted(1000), drawn(5000, 1)
    confidence, raw = np.array([*map(calibration.of, evidence)]), np.exp([own.logprob for own in evidence])
    assert np.abs(confidence - chance).mean() < 0.03 < 0.15 < np.abs(raw - chance).mean()
    for accuracy in (0.8, 0.9, 0.95):
        assert right[confidence >= calibration.threshold(accuracy)].mean() == pytest.approx(
            accuracy, abs=0.02
        )


def test_many_sure_answers_do_not_carry_an_unsure_one():
    evidence = [Evidence(math.log(chance), 1, 1) for chance in [0.999] * 980 + [0.4] * 20]
    calibration = Calibration.fit(evidence, [True] * 988 + [False] * 12, [False] * 1000, ["c0"])
    assert calibration.of(evidence[-1]) < calibration.threshold(0.95) == pytest.approx(0.7)


def test_few_rows_promise_little():
    assert fitted(50).threshold(0.99) == math.inf and fitted(50).threshold(0.8) < 1


@pytest.mark.parametrize("right", [True, False])
def test_answers_that_are_all_right_or_all_wrong_still_give_a_fit(right):
    evidence, *_ = drawn(100, 0)
    calibration = Calibration.fit(evidence, [right] * 100, [False] * 100, ["c0"])
    assert np.mean([*map(calibration.of, evidence)]) == pytest.approx(int(right), abs=0.02)
    assert math.isfinite(calibration.threshold(0.95)) == right


@pytest.mark.parametrize("ship", ["experts", "best"])
def test_replies_have_the_runs_confidence_also_after_a_retraining(
    shared, tiny, tmp_path, monkeypatch, cli, ship
):
    monkeypatch.chdir(shutil.copytree(shared, tmp_path / "copy"))
    monkeypatch.setattr("tasks.stages.evaluation.confidence.MIN_ROWS", 10)
    (tmp_path / "mine.py").write_text("def even(sample, answer): return len(sample.question) % 2 == 0")
    config = shared_config(tiny) | {"scorer": f"{tmp_path}/mine.py:even", "name": "first"}
    config["experts"]["ship"] = ship  # both score the same, so `best` is the one adapter
    train(TrainConfig.parse(config), "first")
    known = {question for (question,) in values("workspace", "SELECT question FROM samples")}
    rows = [row for row in DEMO_ROWS if row["question"] in known]
    data = write_jsonl(tmp_path / "data.jsonl", [*rows, {"question": "Rain in Oslo?", "answer": "yes"}])
    flags = "--from=first", "--out=next", "--set=name=next", f"--scorer={config['scorer']}"
    assert "target accuracy" in cli("train", data, *flags)

    for name in ("first", "next"):
        query = "SELECT question, answer_confidence FROM confidences JOIN samples USING (run, sample_id)"
        stored = dict(values("workspace", f"{query} WHERE run = '{name}'"))
        replies = Router.load(name).generate([*stored], max_new_tokens=8)
        ended = [(reply.answer_confidence, reply.finish_reason == "stop") for reply in replies]
        expected = [value * is_whole for value, (_, is_whole) in zip(stored.values(), ended, strict=True)]
        assert [value for value, _ in ended] == pytest.approx(expected, abs=1e-3) and len(stored) > 10
    first, later = (Calibration.read(Bundle.open(name)) for name in ("first", "next"))
    assert first.weights != later.weights and first.experts == later.experts
    assert Router.load("next").generate("Hi", expert=later.experts[0])[0].answer_confidence is None


def test_without_right_and_wrong_it_is_null_and_the_run_says_why(shared, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shared, tmp_path / "copy"))
    train(TrainConfig.parse(shared_config(tiny) | {"scorer": "chrf"}), "prose")
    (note,) = [
        n["text"] for n in all_runs(Workspace.open("workspace"))[-1].notes if n["kind"] == "no_confidence"
    ]
    assert "not scored as right or wrong" in note
    assert Router.load("prose").generate("Hi")[0].answer_confidence is None
