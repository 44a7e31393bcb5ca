import numpy as np
import pytest

from router_core import Sample
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.scorers.choice import chosen_option
from router_core.evaluation.scoring import majority_answer, score_answer

CALL = Sample("q", '{"name": "alarm_set", "arguments": {"time": "5"}}', "call")


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('{"name": "alarm_set", "arguments": {"time": "other"}}', 1),
        ('Sure [1]:\n```json\n{"arguments": {"name": "Bo"}, "name": "alarm_set"}\n```', 1),
        ('{"name": "alarm_set", "arguments": {"time": "cut o', 1),
        ('{"name": "alarm_query", "arguments": {"name": "alarm_set"}}', 0),
        ('{"name": "alarm_query", "arguments": {"name": "alarm_set"}', 0),
        ('[{"name": "alarm_set"}, {"name": "alarm_query"}]', 0),
        ('[{"name": "alarm_set"}, {"name": "alarm_query", "arguments": {"cut', 0),
        ('{"name": "alarm_set"} and later perhaps {"name": "alarm_query"}', 1),
        ('{"name": "alarm_set_all"}', 0),
        ("I would call alarm_set.", 0),
        ("", 0),
    ],
)
def test_calls_are_scored_by_endpoint(answer, score):
    assert score_answer(CALL, answer) == ("endpoint", score)


@pytest.mark.parametrize(
    ("answer", "option"),
    [
        ("B", "10"),
        ("B. 10", "10"),
        ("(C) because", "red wine"),
        ("**A**", "1"),
        ("Ｂ", "10"),
        ("The answer is D.", "red"),
        ("Answer: A because it is", "1"),
        ("Option A is wrong. The answer is B.", "10"),
        ("A. 1\nB. 10\nC. red wine", None),
        ("答案是B", "10"),
        ("정답은 C입니다", "red wine"),
        ("It is 10.", "10"),
        ("I like red wine", "red wine"),
        ("E. coli", "E. coli"),
        ("A patient would say 10", "10"),
        ("Answer: A patient would say 10", "10"),
        ("A tired bored patient", None),
        ("either 1 or 10", None),
        ("1.5", None),
        ("Z", None),
        ("", None),
    ],
)
def test_the_chosen_option_is_read_from_letter_or_text(answer, option):
    assert chosen_option(answer, ["1", "10", "red wine", "red", "none", "E. coli"]) == option


def test_the_trained_reply_scores_in_full_even_when_options_are_letters():
    sample = Sample("Blood group?", "A", "mcq", choices=["B", "A", "O"])
    assert score_answer(sample, sample.reply) == ("choice", 1)
    assert score_answer(sample, "A. B") == ("choice", 0)


def test_free_text_is_scored_by_chrf():
    sample = Sample("q", "abc")
    # "ab" has precision 1 at orders 1 and 2, and recall 2/3 and 1/2; beta is 2.
    recall = (2 / 3 + 1 / 2) / 2
    assert score_answer(sample, "ab") == ("chrf", pytest.approx(5 * recall / (4 + recall)))
    assert [score_answer(sample, answer)[1] for answer in ("abc", "xyz", "")] == [1, 0, 0]


def test_the_majority_guess_counts_endpoints_not_whole_answers():
    others = [Sample("q", '{"name": "stop"}', "call")] * 2
    alarms = [Sample("q", f'{{"name": "alarm_set", "arguments": {{"time": {i}}}}}', "call") for i in range(3)]
    assert score_answer(CALL, majority_answer(others + alarms)) == ("endpoint", 1)


def test_the_interval_matches_the_normal_one_and_translations_do_not_narrow_it():
    scores, units = [1.0] * 120 + [0.0] * 280, [str(i) for i in range(400)]
    half = 1.96 * np.sqrt(0.3 * 0.7 / 400)
    for copies in (1, 5):
        estimate = bootstrap_mean(scores * copies, units * copies, seed=0)
        assert (estimate.n, estimate.score) == (400 * copies, pytest.approx(0.3))
        assert (estimate.ci_low, estimate.ci_high) == pytest.approx((0.3 - half, 0.3 + half), abs=0.005)
