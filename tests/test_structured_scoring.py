"""Structured answers are right or wrong. All rows are model-written."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from router_core import Sample
from router_core.evaluation.automatic import choose_scorers
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.scoring import SourceScorers, majority_answer, score_answer

FRUIT = "Which is a fruit?\nOptions:\n(A) leek\n(B) plum"
ALARM = "[IN:SET_ALARM [SL:TIME at 7 ] [SL:DAY 明天 ] ]"
COUNT = "SELECT count(*) FROM parcels WHERE town = 'Bergen'"
JOINED = "SELECT p.id FROM parcels AS p JOIN towns t ON p.town = t.id WHERE t.size > 5 AND p.kg < 2"
PROSE = "Open the settings and choose a new password."


def assert_scores(scorer, gold, right, wrong, question="q"):
    """The gold answer chooses the scorer. It runs in a thread, as in a flow."""
    row = Sample(question, gold)
    scorers = SourceScorers.of([row])
    with ThreadPoolExecutor(1) as pool:
        scores = {a: pool.submit(scorers.score, row, a).result() for a in (gold, *right, *wrong, "")}
    assert scores == {answer: (scorer, answer in (gold, *right)) for answer in scores}


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            '{"kind": "junk"}',
            [
                '{"kind":"junk"}',
                'Sure:\n```json\n{"kind": "junk"}\n```\nDone.',
                '{"kind":"junk"}\n\nQ: x\n{}',
            ],
            ['{"kind": "work"}', '{"kind": "Junk"}', '{"kind": "junk", "a": 1}', '{"kind": "junk"'],
        ),
        ('```json\n{"a": [1, 2], "b": true}\n```', ['{"b":true,"a":[1.0,2]}'], ['{"a":[2,1],"b":true}']),
        ("[1, NaN]", ["[1,NaN]"], ["[true, NaN]", '["1", NaN]', '[1, "NaN"]']),
        ('{"code": "Run: ```ls```"}', ['```\n{"code":"Run: ```ls```"}\n```'], ["ls"]),
    ],
)
def test_json_is_compared_by_value(gold, right, wrong):
    assert_scores("json", gold, right, wrong)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            COUNT,
            [
                "select COUNT(*) from PARCELS where TOWN='Bergen';",
                f"Here it is:\n```sql\n{COUNT}; -- all of them\n```",
                'SELECT count(*) FROM `parcels` p WHERE (p."town" = "Bergen")',
                f"{COUNT}\n\nQuestion: And the towns?\nSELECT 1",
            ],
            [
                *(
                    COUNT.replace("=", "!="),
                    COUNT.replace("Bergen", "bergen"),
                    f"{COUNT}; DROP TABLE parcels",
                ),
                *(COUNT.replace("'Bergen'", '"bergen"'), COUNT.replace("'", ""), COUNT[:-1], "SHOW me how"),
            ],
        ),
        (
            JOINED,
            ["select a.id from parcels a inner join towns b on b.id = a.town where a.kg < 2 and 5 < b.size"],
            [JOINED.replace(*change) for change in (("AND", "OR"), ("JOIN", "LEFT JOIN"), ("p.id", "t.id"))],
        ),
        (
            "SELECT a FROM t ORDER BY a",
            ["select a from t order by a asc"],
            ["SELECT a FROM t ORDER BY a DESC"],
        ),
        ("SELECT (a + b) * c FROM t", ["SELECT ((a+b)*c) FROM t"], ["SELECT a + b * c FROM t"]),
        ("SELECT a.x FROM t a, t b", ["select A.x from t A, t B"], ["SELECT b.x FROM t a, t b"]),
        ("SELECT TOP 3 my_f(a) FROM t", ["select top 3 MY_F(a) from t"], ["SELECT TOP 4 my_f(a) FROM t"]),
        ("update t set a = 'x' where b = 0", ["UPDATE t SET a='x' WHERE b=0"], ["update t set a = 'x'"]),
    ],
)
def test_sql_is_compared_by_its_tree(gold, right, wrong, caplog):
    assert_scores("sql", gold, right, wrong)
    assert not caplog.records


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            ALARM,
            ["[IN:SET_ALARM[SL:DAY 明 天][SL:TIME At 7]]", f"```\n{ALARM}\n```"],
            [
                ALARM.replace("SET", "GET"),
                ALARM.replace("7", "8"),
                ALARM[:-1],
                f"{ALARM} ]",
                f"{ALARM} [IN:A ]",
            ],
        ),
        ("[IN:STOP ]", ["[IN:STOP]"], ["[IN:STOP now ]", "IN:STOP"]),
        ('(send (to "Bo ) B") (at 7))', ['( SEND(to "Bo ) B")(at 7) )'], ['(send (to "bo ) b") (at 7))']),
        ("(minus (size a) (size b))", [], ["(minus (size b) (size a))", "(minus (size a (size b)))"]),
        ("(lambda $0 e (flight $0))", ["( lambda $0 e ( flight $0 ) )"], ["(lambda $0 e (fare $0))"]),
    ],
)
def test_a_parse_is_compared_by_its_tree(gold, right, wrong):
    assert_scores("tree", gold, right, wrong)


@pytest.mark.parametrize("gold", ["(B)", "B", "B. plum", "plum", "Leeks are not. So the answer is (B)."])
@pytest.mark.parametrize(
    "question",
    [FRUIT, "A fruit? A) leek B) plum C) E. coli", "水果？\nA. leek\nB. plum\nReply with a letter."],
)
def test_options_in_the_question_are_a_choice(gold, question):
    right = ["B", "(B) plum", "Plum.", "The answer is B", "(B)\n\nQuestion: Which is green?\nAnswer: (A)"]
    assert_scores("option", gold, right, ["(A)", "leek", "(A) or (B)", "Z"], question)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "6",
            [
                "The answer is 6",
                r"\boxed{\sqrt{36}}",
                r"$2^2 + 2 = 6$",
                "It is 6!",
                "6 + a tip",
                "6 m^{2}",
                "Answer: 6 (2^2+2)",
            ],
            [
                r"The answer is $6\sqrt{3}$",
                r"The answer is 6\pi",
                "6√3",
                "It is 6π.",
                r"So \sqrt{6}",
                "#### 6^2",
                r"Of 6, the answer is \pi",
            ],
        ),
        (
            r"6\sqrt{3}",
            [r"The answer is $\sqrt{108}$.", r"\boxed{x = 6\sqrt3 \text{ cm}}", "6*sqrt(3)", r"\(6√3\)"],
            ["6", "3", r"6\sqrt{2}", "10.39"],
        ),
        (
            r"\frac{1}{3}",
            ["1/3", r"So \frac13", "0.333333", r"It is $\dfrac{2}{6}$ of a cup"],
            ["0.3", "3", r"-\frac{1}{3}"],
        ),
        (r"\boxed{2^{100}}", ["4^{50}", str(2**100)], ["2^{100}+1"]),
        ("x^2 + 2x + 1", ["(x+1)^2", "So it is $1 + 2x + x^2$."], ["(x-1)^2", "(y+1)^2", "1"]),
        (r"\boxed{\frac{1}{2}x}", ["x/2", "The answer is 0.5x"], [r"\frac{1}{2x}", "1/2", r"\boxed{|x|/2}"]),
        ("y = 2x + 1", ["2x+1", r"\boxed{2x - y + 1 = 0}"], ["y = 2x - 1", r"\boxed{y < 2x + 1}"]),
        (r"\boxed{x^2 + y^2 = 1}", ["y^2 = 1 - x^2"], ["1", "x^2 - y^2 = 1"]),
        (r"\boxed{1 < x \le 2}", [r"\boxed{(1, 2]}"], [r"\boxed{1 < x < 2}"]),
        (r"(3, \frac{\pi}{2})", [r"\left(3, \pi/2\right)"], [r"(\pi/2, 3)", "3"]),
        (r"\boxed{[0, \infty)}", [r"[0.0, \infty)"], [r"(0, \infty)"]),
        (r"\boxed{1, \sqrt{2}}", [r"\boxed{2^{1/2}, 1}"], [r"\boxed{1}"]),
        (r"\boxed{1 + 2i}", ["1 - 2/i"], ["1 - 2i"]),
        (r"\boxed{\text{east}}", ["East"], ["seat"]),
        (r"\boxed{\binom{n}{2}}", [r"\binom{n} {2}"], [r"\binom{n}{3}"]),
    ],
)
def test_a_symbolic_result_is_compared_by_value(gold, right, wrong, caplog):
    assert_scores("number", gold, right, wrong)
    assert not caplog.records


def test_a_made_up_next_question_does_not_count():
    right = [
        "7+7 = 14\n#### 14\n\nQuestion: What is 1 plus 2?\nAnswer: 1+2 = 3\n#### 3",
        "#### 14\nWhat is 1 plus 2?\n#### 3",
        "There are 14 pears.\n\n**Problem 2:** Add 1 and 2.\n\\boxed{3}",
        "Let me restate it.\nQuestion: What are 2 bags of 7?\n#### 14",
    ]
    assert_scores("number", "2*7 = 14\n#### 14", right, ["#### 3\n\nQ: And 7 plus 7?\n#### 14"])


@pytest.mark.parametrize(
    "prose",
    [
        *("Select the file from the menu", "select the file from the menu", "Select File > Save from menu"),
        *(
            "delete my [meal_type : dinner]",
            "Update your app.",
            "With care, it lasts.",
            "Drop table salt",
            "Create a new_user account first.",
        ),
        *(
            "(see the manual (page 3))",
            "[not applicable]",
            "[Note: it rains]",
            "(a) Open it. (b) Close it (fully)",
        ),
        *("[Docs](https://example.org)", "{name} is a placeholder", 'Send this:\n```json\n{"a": 1}\n```'),
        *("A plum is sweet, and a leek is not.", "Use C++ or press a + b to go on"),
    ],
)
def test_prose_stays_prose(prose):
    assert choose_scorers([Sample(FRUIT, prose)]) == {"qa": "chrf"}


def test_each_row_of_a_mixed_source_gets_its_own_scorer():
    wanted = {
        **dict.fromkeys([PROSE, "Select the file from the menu", "It rains."], "chrf"),
        **dict.fromkeys([COUNT, "select name from towns"], "sql"),
        **dict.fromkeys([ALARM, "(stop)"], "tree"),
        **dict.fromkeys([r"2\pi", "42"], "number"),
        '<think>Hm.</think>{"a": 1}': "json",
        "(B)": "option",
    }
    rows = [Sample(FRUIT, gold) for gold in wanted]
    scorers = SourceScorers.of(rows)
    assert [scorers.score(row, row.answer) for row in rows] == [(name, 1) for name in wanted.values()]
    assert choose_scorers(rows) == {"qa": "chrf"}


@pytest.mark.parametrize(("sentences", "scorer"), [(3, "number"), (20, "chrf")])
def test_numbers_among_prose_are_results_unless_they_are_rare(sentences, scorer):
    rows = [Sample("q", gold) for gold in ("1999", *[PROSE] * sentences)]
    assert SourceScorers.of(rows).score(rows[0], "1999") == (scorer, 1)


def test_the_majority_guess_of_expressions_is_scored_as_one():
    rows = [
        Sample("q", rf"Step {i}: \boxed{{{result}}}") for i, result in enumerate([r"\pi r", r"\pi r", "3"])
    ]
    assert SourceScorers.of(rows).score(rows[0], majority_answer(rows, "number")) == ("number", 1)


@pytest.mark.parametrize("scorer", ["json", "sql", "tree", "option"])
def test_a_named_scorer_matches_other_rows_exactly(scorer):
    scores = [
        score_answer(Sample("q", "Lima"), answer, find_scorer(scorer))[1] for answer in ("lima.", "Rome")
    ]
    assert scores == [1, 0]


@pytest.mark.parametrize("gold", ['{"a": [1]}', COUNT, ALARM, "(B)", "6", "x^2 + 1"])
def test_a_huge_or_deeply_nested_answer_is_wrong(gold):
    row = Sample(FRUIT, gold)
    pieces = ("[", "(", '{"a":', "[IN:A ", "```", "\n", " ", "1+", "x^", "\nQ: ")
    formulas = [
        *("9^9^9^9", "9^{9^{9^9}}", "(9^{9^{9^9}}, 1)", "(9^{99999999999}, 1)", "(99!)!", "1e999999999"),
        *(r"\binom{9999999999}{99999999}", "(x+y+z+w)^{999}", r"\sin(99999x)^{99}", "1/0", "0/0", "(1,2)^3"),
        *("(" * 40 + "2" + ")" * 40, r"x^9 + y^9 x = \cos(xy)", "__import__('os').getpid()"),
    ]
    answers = [
        *(piece * 5000 for piece in pieces),
        *("[" * 5000 + "]" * 5000, "SELECT " + "(" * 500 + "1" + ")" * 500, "SELECT " + "NOT " * 450 + "1"),
        *("SELECT a FROM t" + " JOIN t" * 60, *(rf"\boxed{{{formula}}}" for formula in formulas)),
    ]
    scorers = SourceScorers.of([row])
    assert [answer[:40] for answer in answers if scorers.score(row, answer)[1]] == []


def test_prose_and_plain_numbers_load_no_parser():
    program = """
import sys
from router_core.data.sample import Sample
from router_core.evaluation.scoring import SourceScorers
rows = [Sample("q", "It rains."), Sample("q", "#### 6")]
assert [SourceScorers.of(rows).score(row, row.answer)[1] for row in rows] == [1, 1]
print(*{"sqlglot", "math_verify"} & sys.modules.keys())
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == b"\n"
