"""A study with a judge and a tagger, on a stub endpoint."""

import json
import os
import shutil
import subprocess
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from serving import COMMAND
from stub import Raw, completion, endpoint
from studies import rows, small_config, stages_built, values, written
from tiny import write_jsonl

from flows.config import StudyConfig
from flows.study import study
from router_core import InputError, Sample
from router_core.errors import EngineError
from router_core.evaluation.judge import CRITERIA, judge_request
from router_core.evaluation.taxonomy import IAB_TIER_1, TaggerConfig

pytestmark = pytest.mark.real_run
QUIZ = [
    {
        "question": f"What is the sum of {i} and one?",
        "answer": f"{i + 1}",
        "id": i,
        "split": "test" if i < 24 else "train",
    }
    | ({"choices": [f"{i + 1}", "nothing"], "answer": "A"} if i % 2 else {})
    for i in range(60)
]


def number(text):
    return int(text.split()[5])


def model(request):
    """Fails on questions 0 and 1. Else it tags by parity, and calls every third answer correct."""
    judging = "correct" in request.fields
    n = number(request.data["input" if judging else "question"])
    if n < 2:
        return completion("{", "length" if n else "stop")
    return (
        {"reason": "so", "correct": n % 3 == 0} if judging else {"category": "Pets" if n % 2 else "Science"}
    )


def config_for(folder, tiny, url, **judge):
    config = small_config(
        folder, tiny("llama"), representations=["average"], partition={"k": [2], "reducer": "none"}
    )
    write_jsonl(folder / "quiz.jsonl", QUIZ)
    config["experts"]["baselines"] = ["base"]
    return config | {
        "judge": {"url": url, "model": "stub", "retries": 0, **judge},
        "tagger": {"url": url, "model": "stub"},
    }


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("judged")
    with endpoint(model) as (url, seen), pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUNNEL_ROUTER_ENDPOINT_KEY", "sk-secret")
        study(StudyConfig.parse(config_for(folder, tiny, url)), str(folder / "workspace"))
    return folder / "workspace", seen


@pytest.fixture
def workspace(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "workspace")


def test_the_judge_sees_only_input_answer_and_reference_and_no_function_call(first):
    workspace, seen = first
    asked = [request.data for request in seen if "correct" in request.fields]
    given = rows(
        workspace,
        "SELECT question, choices, s.answer AS gold, a.answer FROM answers a JOIN samples s USING "
        "(sample_id) WHERE source = 'quiz'",
    )
    samples = [
        (Sample(r["question"], r["gold"], "mcq" if r["choices"] else "qa", choices=r["choices"]), r["answer"])
        for r in given
    ]
    expected = {(sample.user_turn, answer, sample.reply) for sample, answer in samples}
    assert {tuple(data) for data in asked} == {("input", "answer", "reference")}
    assert sorted(tuple(data.values()) for data in asked) == sorted(expected)
    scorers = values(workspace, "SELECT DISTINCT format, scorer FROM answers JOIN samples USING (sample_id)")
    assert set(scorers) == {("call", "call"), ("mcq", "judge"), ("qa", "judge")}


def test_a_failed_verdict_is_shown_and_is_not_wrong(first):
    found = values(first[0], "SELECT n, failed, score FROM scores WHERE source = 'quiz'")
    assert found == [(22, 2, pytest.approx(7 / 22))] * 2
    failed = values(first[0], "SELECT DISTINCT sample_id, failure, score FROM answers WHERE failure NOT NULL")
    assert set(failed) == {("quiz:0", "malformed", None), ("quiz:1", "cut_off", None)}
    page = (first[0] / "report.html").read_text(encoding="utf-8")
    assert "The judge failed on 2 answers (cut_off)" in page and "The tagger failed on 1 samples" in page


def test_only_rows_without_a_topic_are_tagged_and_a_failure_is_no_topic(first):
    workspace, seen = first
    found = Counter(values(workspace, "SELECT source, tagger, if(source = 'quiz', topic, NULL) FROM samples"))
    assert found == {
        ("calls", "data", None): 138,
        ("quiz", None, None): 2,
        ("quiz", "llm:stub", "Pets"): 29,
        ("quiz", "llm:stub", "Science"): 29,
    }
    enums = [request.fields["category"]["enum"] for request in seen if "category" in request.fields]
    assert enums == [list(IAB_TIER_1)] * 60


def test_only_rows_without_a_language_get_a_detected_one(first):
    found = values(
        first[0],
        "SELECT source, language_detected, count(DISTINCT language), min(language) FROM samples GROUP BY "
        "ALL ORDER BY 1",
    )
    assert [row[:3] for row in found] == [("calls", False, 5), ("quiz", True, 1)]
    assert found[1][3] == "en"


def test_the_key_reaches_the_endpoint_and_nothing_that_is_kept(first):
    workspace, seen = first
    assert {request.key for request in seen} == {"Bearer sk-secret"}
    kept = [path for root in (workspace, Path(os.environ["PREFECT_HOME"])) for path in root.rglob("*")]
    assert not [path for path in kept if path.is_file() and b"sk-secret" in path.read_bytes()]


def test_a_rerun_asks_nothing_and_another_tagger_retrains_nothing(workspace, tiny, tmp_path):
    before = written(workspace)
    with endpoint(lambda _: {"category": "sums"}) as (url, seen):
        config = config_for(tmp_path, tiny, url)
        study(StudyConfig.parse(config), str(workspace))
        assert (seen, written(workspace)) == ([], before)
        config["tagger"]["categories"] = ["sums", "products"]
        study(StudyConfig.parse(config), str(workspace))
    assert [name.split("/")[0] for name, _ in written(workspace) - before] == ["tags"]
    assert values(workspace, "SELECT DISTINCT topic FROM samples WHERE source = 'quiz'") == [("sums",)]


def test_a_rerun_fills_in_the_verdicts_that_never_came(workspace, tiny, tmp_path):
    def flaky(request):
        return Raw(500) if number(request.data["input"]) == 5 else model(request)

    for reply, failed in [(flaky, 3), (model, 2)]:
        with endpoint(reply) as (url, seen):
            study(StudyConfig.parse(config_for(tmp_path, tiny, url, revision="new")), str(workspace))
        assert values(workspace, "SELECT DISTINCT failed FROM scores WHERE source = 'quiz'") == [(failed,)]
    assert {number(request.data["input"]) for request in seen} == {5}


def test_a_judge_that_is_not_there_stops_the_study_once_the_data_is_read(tiny, tmp_path):
    with endpoint(model) as (url, _):
        config = StudyConfig.parse(config_for(tmp_path, tiny, url))
    with pytest.raises(EngineError, match="The judge does not answer"):
        study(config, str(tmp_path / "workspace"))
    assert stages_built(tmp_path / "workspace", set()) == {"samples": 1, "omissions": 1}


@pytest.mark.long
def test_a_kill_in_mid_judging_repeats_no_saved_request(workspace, tiny, tmp_path, prefect_api):
    answered, stalled, gone = [], threading.Semaphore(0), threading.Event()
    first_ten = threading.Semaphore(10)

    def stalling(request):
        if first_ten.acquire(blocking=False):
            answered.append(request.prompt)
        else:
            stalled.release()
            gone.wait(120)
        return model(request)

    with endpoint(stalling) as (url, _):
        (tmp_path / "c.yaml").write_text(
            yaml.safe_dump(config_for(tmp_path, tiny, url, revision="new", concurrency=2))
        )
        command = [COMMAND, "study", tmp_path / "c.yaml", "--workspace", workspace]
        with subprocess.Popen(command, env=os.environ | {"PREFECT_API_URL": prefect_api}) as process:
            both_stalled = all(stalled.acquire(timeout=240) for _ in range(2))
            process.kill()
        gone.set()
    assert both_stalled
    with endpoint(model) as (url, seen):
        study(StudyConfig.parse(config_for(tmp_path, tiny, url, revision="new")), str(workspace))
    ((distinct,),) = values(
        workspace, "SELECT count(DISTINCT (sample_id, answer)) FROM answers WHERE scorer = 'judge'"
    )
    assert len(seen) == distinct - 10
    assert not set(answered) & {request.prompt for request in seen}
    assert values(workspace, "SELECT DISTINCT n FROM scores WHERE source = 'quiz'") == [(22,)]


def test_the_criteria_are_shuffled_by_seed_and_question_but_not_by_answer():
    def order(question, answer, seed):
        return tuple(sorted(CRITERIA, key=judge_request(Sample(question, "gold"), answer, seed).prompt.index))

    assert len({order("q", f"answer {n}", 0) for n in range(20)}) == 1
    assert len({order("q", "a", seed) for seed in range(20)}) > 8
    assert len({order(f"q{n}", "a", 0) for n in range(20)}) > 8


def test_without_an_endpoint_the_encoder_tags_by_the_nearest_category(tiny, tmp_path):
    from sentence_transformers import SentenceTransformer

    categories = ["What is the sum of 7 and one?", "What is the sum of 40 and one?", "Weather"]
    config = config_for(tmp_path, tiny, None) | {
        "tagger": {"categories": categories},
        "encoder": {"model": tiny("xlm_roberta")},
    }
    study(StudyConfig.parse(config), str(tmp_path / "w"), "partition")
    found = rows(tmp_path / "w", "FROM samples WHERE source = 'quiz' AND format = 'qa'")
    encoder = SentenceTransformer(tiny("xlm_roberta"))
    cosines = encoder.similarity(
        encoder.encode([row["question"] for row in found]), encoder.encode(categories)
    )
    assert [row["topic"] for row in found] == [
        categories[index] for index in np.argmax(cosines.numpy(), axis=1)
    ]
    assert len({row["topic"] for row in found}) > 1
    assert {row["tagger"] for row in found} == {f"encoder:{tiny('xlm_roberta')}"}


def test_agreement_with_a_label_file(cli, first, tmp_path):
    (tmp_path / "labels.csv").write_text(
        "Sample_ID,question,Topic\nquiz:2,,science\nquiz:3,,Pets\n,what is the SUM of 4 and one?,Science\n"
        "quiz:5,,Law\nquiz:0,,Law\nquiz:999,,Law\n"
    )
    found = json.loads(cli("agreement", tmp_path / "labels.csv", "--workspace", first[0], "--format=json"))
    assert [(row["tagger"], row["n"], row["agreement"]) for row in found] == [
        ("llm:stub", 4, 0.75),
        ("(no tag)", 1, None),
        ("(not in the run)", 1, None),
    ]
    (tmp_path / "labels.csv").write_text("sample_id,label\nquiz:2,Law\n")
    with pytest.raises(InputError, match="line 2: it needs a `topic`"):
        cli("agreement", tmp_path / "labels.csv", "--workspace", first[0])


def test_a_tier_keeps_the_branches_that_end_above_it(tmp_path):
    (tmp_path / "t.tsv").write_text(
        "A title\nName\tTier 1\tTier 2\tTier 3\nx\tCars\nx\tCars\tVans\nx\tCars\tVans\tMini\nx\tLaw\n"
    )
    names = [TaggerConfig(taxonomy=str(tmp_path / "t.tsv"), tier=tier).names() for tier in (1, 2)]
    assert names == [["Cars", "Law"], ["Cars > Vans", "Law"]]
    with pytest.raises(InputError, match=r"no header with .*Tier 4"):
        TaggerConfig(taxonomy=str(tmp_path / "t.tsv"), tier=4).names()


def test_the_built_in_categories_are_tier_1_of_the_iab_file(real_data):
    (path,) = (real_data / "sources/iab").glob("*.tsv")
    assert sorted(TaggerConfig(taxonomy=str(path)).names()) == sorted(IAB_TIER_1)
    assert len(IAB_TIER_1) == 37
