import json
from dataclasses import asdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from router_core import Sample
from router_core.data.sample import StudySample
from router_core.evaluation.automatic import choose_scorers
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.judge import judge_request
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.scorers.choice import chosen_option
from router_core.evaluation.scoring import SourceScorers, majority_answer, score_answer
from tasks.stages.evaluation.scores import write_scores

CALL = Sample("q", '{"name": "alarm_set", "arguments": {"time": "5"}}', "call")


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ('{"name": "alarm_set", "arguments": {"time": "other"}}', 1),
        ('Sure [1]:\n```json\n{"arguments": {"name": "Bo"}, "name": "alarm_set"}\n```', 1),
        ('{"name": "alarm_set", "arguments": {"time": "cut o', 1),
        ('{"name": "alarm_query", "arguments": {"name": "alarm_set"}}', 0),
        ('{"name": "alarm_query", "arguments": {"name": "alarm_set"}', 0),
        ('[{"name": "alarm_set"}, {"name": "alarm_query"}]', 0),
        ('[{"name": "alarm_set"}, {"name": "alarm_query", "arguments": {"cut', 0),
        ('{"name": "alarm_set"} and later perhaps {"name": "alarm_query"}', 0),
        ('{"name": "alarm_set_all"}', 0),
        ("I would call alarm_set.", 0),
        ("", 0),
    ],
)
def test_calls_are_scored_by_endpoint(answer, value):
    assert score_answer(CALL, answer, find_scorer("endpoint")) == ("endpoint", value)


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


METAL = Sample("Which is a metal?", "Iron", "mcq", choices=["Wood", "Iron", "Glass", "Wool"])


def score(scorer, gold, answer):
    return score_answer(Sample("q", gold), answer, find_scorer(scorer))[1]


@pytest.mark.parametrize(
    "answer",
    [
        "<think>Perhaps the answer is A? No.</think> The answer is B.",
        "The answer is A, surely.\n</think>\n\nB",
        "[THINK]Answer: C[/THINK]Iron",
        r"\boxed{B}",
        r"A. Wood burns, so $\boxed{\text{B}}$",
        r"Not wood: \boxed{\textbf{(B) } Iron}",
        r"Not wood: \boxed{Iron}",
        '{"answer": "B"}',
        '```json\n{"reason": "Option A burns", "answer": "b"}\n```',
        "{'choice': 'B'}",
        "<answer>B</answer>",
        *("b", "b)", "(b)", "b. iron", '"B"', "The answer is b.", "B - it conducts", "B, as it conducts"),
        "B is correct.",
        "Option A is wrong, and option B is the right one.",
        "**B** ist richtig.",
        "B是正确的",
        "Bが正解です",
        "答案应该是B",
        "正确答案为：B",
        "不选A，应选B。",
        "正解はBです",
        "答えは「B」です。",
        "正解は選択肢Bです",
        "정답은 B입니다",
        "La respuesta correcta es la B.",
        "A resposta correta é a B",
        "La bonne réponse est B.",
        "Die richtige Antwort lautet B.",
        "La risposta corretta è B",
        "Правильный ответ — B",
        "Đáp án đúng là B",
        "**Answer:** B",
        "The correct answer would be option (B).",
        "I would go with B.",
        "Perhaps the answer is A? No. The answer is B.",
        "The answer is B. Answer A is wrong.",
        "The answer is A. Wait, it burns. Final answer: B",
        "A. Wood burns\nB. Iron conducts\nSo the answer is B",
        "Answer: A\nNo, that burns.\nAnswer: B",
        "A. Wood is not a metal, so the answer is B",
        "The answer is B and I am sure.",
        *("I think B", "So it must be B.", "Wood burns, which leaves **B. Iron**", "Iron, not wood."),
    ],
)
def test_each_of_these_replies_chooses_b_and_no_other(answer):
    assert score_answer(METAL, answer, find_scorer("choice")) == ("choice", 1)


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "The answer is not B.",
            "B is incorrect.",
            "答案不是B",
            "Bは正解ではありません",
            "Answer B is wrong",
        ),
        *("The answer is B or C.", "(B) or (C)", "B, C", "Is the answer B?", "<think>The answer is B."),
        *("The answer is a metal.", "a good question", "I cannot say.", r"\boxed{B"),
        *("Not Iron.", "It isn't iron", "The answer is B and C.", "I don't think B"),
    ],
)
def test_a_denied_doubted_or_unfinished_letter_chooses_nothing(answer):
    for option in METAL.choices:
        assert score_answer(
            Sample("q", option, "mcq", choices=METAL.choices), answer, find_scorer("choice")
        ) == ("choice", 0)


def test_a_letter_inside_an_option_is_not_its_label():
    assert chosen_option("Vitamin C is correct.", ["Vitamin C", "Zinc", "Iron"]) == "Vitamin C"


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("positive", [" Positive.\n", '"POSITIVE"', "**positive**!", "'positive.'"], ["not positive", ""]),
        ("好评", ["「好评」。", "好评！"], ["差评"]),
        ("C++", ["c++."], ["C", "C#"]),
        ("-1", ["-1."], ["1"]),
        ("?", ["?"], ["!", ""]),
    ],
)
def test_labels_match_exactly(gold, right, wrong):
    assert [a for a in right + wrong if score("exact", gold, a)] == right


SUM = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs, and makes 9 * 2 = $<<9*2=18>>18.\n#### 18"


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            SUM,
            ["18", "$18.00", "9 * 2 = 18.", "She makes **18** dollars"],
            [SUM[:-1] + "9", "-18", "1.8", ""],
        ),
        (SUM, ["#### 18\nThat took 2 steps", "#### 1. Add\nIt is 18", "20-18"], ["#### 9\nnot 18", "180"]),
        (
            SUM,
            [r"\boxed{18} in 2 days", r"\boxed{\$18}", r"\boxed{x = 18 \text{ dollars}}"],
            [r"\boxed{18x}"],
        ),
        (
            SUM,
            ["The answer is 18 for 2 days.", "Answer: 9 * 2 = 18", "答案是18，共2天"],
            ["Answer: 9. Or 18"],
        ),
        (SUM, ["<think>9</think>18", "18 m²", "１８", '{"answer": 18, "steps": 2}'], ["<think>18</think>"]),
        ("#### 1,234", ["1234", "1,234.0", "1 234", "1.234,00 €", r"\boxed{1{,}234}"], ["234", "1,2,3,4"]),
        ("1234567", ["1,234,567", "1.234.567", "12,34,567", "1.234567e6"], ["1,234,568"]),
        ("-5", ["It is -5.", "-$5", "$-5", "\u22125", "结果-5"], ["5", "10-5", "10 - 5"]),
        ("1.5", ["3/2", "1,5", "1 1/2", "1½", r"\boxed{\dfrac{3}{2}}"], ["15", "2/3", "3/0"]),
        ("1/3", ["0.333333", "2/6"], ["0.3"]),
        ("50%", ["50", "50 percent", r"\boxed{50\%}"], [".5"]),
        (r"So \boxed{x^2 + 1}", [r"\boxed{x^2+1}", "x^2+1"], [r"\boxed{x^3+1}", "1"]),
        (r"\boxed{x²}", [r"\boxed{x^2}"], [r"\boxed{x³}"]),
        (r"\boxed{x=9, y=2}", [r"\boxed{x = 9, y = 2}"], [r"\boxed{x=1, y=2}", "2"]),
        ("7", ["Answer: She has 3 and buys 4, so she has 7", "Answer: about 7 in 2 days"], ["Answer: 3"]),
        ("3 + 4 = 7 apples", ["7", r"\boxed{7 cm²}"], ["3 + 4 = 8 apples"]),
        ("none", ["None."], ["0", "some"]),
    ],
)
def test_a_sum_is_scored_by_its_final_number(gold, right, wrong):
    assert [a for a in right + wrong if score("number", gold, a)] == right


def texts(*answers):
    return [Sample("q", answer) for answer in answers]


@pytest.mark.parametrize(
    ("samples", "chosen"),
    [
        ([CALL, Sample("q", '{"name": "stop"}', "call")], {"call": "call"}),
        ([Sample("q", '{"name": "stop", "arguments": {}}', "call")], {"call": "endpoint"}),
        ([METAL, CALL, *texts("It rains.")], {"mcq": "choice", "call": "call", "qa": "chrf"}),
        (texts("spam", "Spam.", "not spam", "not spam"), {"qa": "exact"}),
        (texts(*(f"<think>Case {i}</think>spam" for i in range(4))), {"qa": "exact"}),
        (texts(*"010110"), {"qa": "exact"}),
        (texts(*[str(i) for i in range(20)] * 3), {"qa": "number"}),
        (texts(SUM, r"So it is \boxed{3}.", "2 + 2 = 4. The answer is 4.", "$1,200"), {"qa": "number"}),
        (texts("Lima", "Paris", "Rome", "Rome"), {"qa": "chrf"}),
        (texts("It opened in 1999.", "Call 555 0100", "#### 1. Open the lid"), {"qa": "chrf"}),
        (texts(*["Open the settings and choose a new password."] * 4), {"qa": "chrf"}),
        (texts(*["打开设置页面，然后选择一个新的密码，再点击保存按钮即可。"] * 4), {"qa": "chrf"}),
        (texts("So 3 + 4 = 7 apples.", "The answer is 12 km"), {"qa": "number"}),
        (texts("Set retries = 3", "Use x = 2 here"), {"qa": "chrf"}),
        (texts("02134", "10115", "75001"), {"qa": "exact"}),
        (texts("E11.9", "2.4.1", "card_lost"), {"qa": "exact"}),
        (texts(*(f"topic {i % 77}" for i in range(120))), {"qa": "exact"}),
        ([], {}),
    ],
)
def test_the_gold_answers_choose_the_scorer(samples, chosen):
    assert choose_scorers(samples) == chosen


def test_a_call_earns_nothing_where_text_was_wanted():
    text = Sample("q", "The alarm is set. What time?")
    assert SourceScorers.of([text]).score(text, CALL.answer)[1] > 0
    agent = SourceScorers.of([text, CALL])
    assert agent.score(text, f"{text.answer}<tool_call>{CALL.answer}</tool_call>") == ("chrf", 0)
    assert agent.score(text, f"<think>{CALL.answer}</think>{text.answer}") == ("chrf", 1)


def test_neither_a_users_scorer_nor_the_judge_sees_thinking(tmp_path):
    (tmp_path / "own.py").write_text("def size(sample, answer): return len(sample.answer + answer)")
    gold, answer = "<think>Hm.</think>Lima", "<think>Quito?</think>\n\nCusco"
    assert score(f"{tmp_path}/own.py:size", gold, answer) == len("LimaCusco")
    assert judge_request(Sample("q", gold), answer, 0) == judge_request(Sample("q", "Lima"), "Cusco", 0)


def test_the_judge_sees_the_results_of_tools():
    sample = Sample("Weather?", "It is cold.", tool_turns=[{"role": "tool", "content": "minus 17"}])
    assert "minus 17" in str(judge_request(sample, "Cold.", 0))


def test_endpoints_are_reported_beside_whole_calls_and_not_counted_twice(tmp_path):
    answered = [(CALL, '{"name": "alarm_set"}'), (CALL, CALL.answer), (METAL, "A"), (METAL, "C")]
    samples = [
        StudySample(**asdict(s) | {"split": "test"}, sample_id=str(i), source="all", unit=str(i))
        for i, (s, _) in enumerate(answered)
    ]
    scored = {}
    for sample, (_, answer) in zip(samples, answered, strict=True):
        scorer, value = SourceScorers.of(samples).score(sample, answer)
        scored[sample.sample_id] = {"answer": answer, "scorer": scorer, "score": value}
    write_scores(tmp_path, samples, scored, seed=0)
    means = pq.read_table(tmp_path / "scores.parquet").to_pylist()
    overall = {row["scorer"]: (row["n"], row["score"]) for row in means if row["source"] == "overall"}
    assert overall == {"call": (2, 0.5), "endpoint": (2, 1), "choice": (2, 0), "accuracy": (4, 0.25)}


def test_the_majority_guess_fits_the_scorer():
    calls = [Sample("q", json.dumps({"name": "f", "arguments": {"a": a}}), "call") for a in (1, 2, 2)]
    assert majority_answer(calls, "call") == calls[1].answer
    assert majority_answer(texts("1\n#### 1", "3+4\n#### 7", "2+5\n#### 7"), "number") == "7"


def test_the_trained_reply_scores_in_full_even_when_options_are_letters():
    sample = Sample("Blood group?", "A", "mcq", choices=["B", "A", "O"])
    assert score_answer(sample, sample.reply, find_scorer("choice")) == ("choice", 1)
    assert score_answer(sample, "A. B", find_scorer("choice")) == ("choice", 0)


def test_free_text_is_scored_by_chrf():
    sample = Sample("q", "abc")
    # "ab" has precision 1 at orders 1 and 2, and recall 2/3 and 1/2; beta is 2.
    recall = (2 / 3 + 1 / 2) / 2
    assert score_answer(sample, "ab", find_scorer("chrf")) == (
        "chrf",
        pytest.approx(5 * recall / (4 + recall)),
    )
    assert [score_answer(sample, answer, find_scorer("chrf"))[1] for answer in ("abc", "xyz", "")] == [
        1,
        0,
        0,
    ]


def test_the_majority_guess_counts_endpoints_not_whole_answers():
    others = [Sample("q", '{"name": "stop"}', "call")] * 2
    alarms = [Sample("q", f'{{"name": "alarm_set", "arguments": {{"time": {i}}}}}', "call") for i in range(3)]
    assert score_answer(CALL, majority_answer(others + alarms), find_scorer("endpoint")) == ("endpoint", 1)


def test_the_interval_matches_the_normal_one_and_translations_do_not_narrow_it():
    scores, units = [1.0] * 120 + [0.0] * 280, [str(i) for i in range(400)]
    half = 1.96 * np.sqrt(0.3 * 0.7 / 400)
    for copies in (1, 5):
        estimate = bootstrap_mean(scores * copies, units * copies, seed=0)
        assert (estimate.n, estimate.score) == (400 * copies, pytest.approx(0.3))
        assert (estimate.ci_low, estimate.ci_high) == pytest.approx((0.3 - half, 0.3 + half), abs=0.005)
