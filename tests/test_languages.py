"""Language detection on short texts."""

import random
from dataclasses import replace

from tiny import DEMO_ROWS

from router_core import Sample
from router_core.data.languages import detect_language, detect_languages, with_languages
from router_core.data.sample import StudySample

ENGLISH = [f"Could you please tell me what the weather will be like {day}?" for day in ("today", "tomorrow")]
GERMAN = [
    "Kannst du mir bitte sagen, wie das Wetter morgen wird?",
    "Ich möchte einen Tisch für heute buchen.",
]


def rows(*questions):
    return [Sample(question, "answer") for question in questions]


def test_a_text_that_says_too_little_is_unknown():
    assert {detect_language(row) for row in rows("ok", "Yes", "12 + 7", "👍", "")} == {"unknown"}


def test_the_rest_of_the_source_settles_a_short_text_only_if_it_agrees():
    assert detect_languages(rows("ok", *ENGLISH * 5))[0] == "en"
    assert detect_languages(rows("ok", *GERMAN * 5))[0] == "de"
    assert detect_languages(rows("ok", *(ENGLISH + GERMAN) * 5))[0] == "unknown"


def test_a_clear_text_keeps_its_language_among_others():
    assert detect_languages(rows(GERMAN[0], *ENGLISH * 500))[0] == "de"


def test_a_follow_up_takes_the_language_of_the_users_earlier_turns_unless_it_has_its_own():
    history = [{"role": "user", "content": GERMAN[0]}, {"role": "assistant", "content": " ".join(ENGLISH)}]
    assert [detect_language(Sample(q, "a", history=history)) for q in ("ok", ENGLISH[0])] == ["de", "en"]


def test_labels_win_and_count_as_evidence():
    labelled = [Sample(ENGLISH[0], "a", language="de-DE")] * 10
    assert detect_languages([*rows("ok"), *labelled]) == ["de", *["de-DE"] * 10]


def test_each_source_is_its_own_evidence():
    samples = [
        StudySample(question, "a", sample_id=question, source=source, split="train", unit=question)
        for pair in zip(["ok", *ENGLISH * 5], ["ok", *GERMAN * 5], strict=True)
        for source, question in zip("ab", pair, strict=True)
    ]
    samples[-1] = replace(samples[-1], language="gsw")
    found = [(sample.language, sample.language_detected) for sample in with_languages(samples)]
    assert found == [*[("en", True), ("de", True)] * 10, ("en", True), ("gsw", False)]


def test_the_demo_rows_are_rarely_wrong_in_any_order():
    samples = rows(*(row["question"] for row in DEMO_ROWS))
    found = detect_languages(samples)
    wrong = sum(code not in (row["language"], "unknown") for code, row in zip(found, DEMO_ROWS, strict=True))
    assert wrong <= 0.005 * len(found) and found.count("unknown") <= 0.05 * len(found)
    order = random.Random(0).sample(range(len(samples)), len(samples))
    assert detect_languages([samples[i] for i in order]) == [found[i] for i in order]


def test_romanised_text_is_unknown_even_if_a_few_rows_look_like_some_language():
    hinglish = [
        *("mujhe kal ka mausam batao", "mera order kab tak aayega bhai", "kya kal baarish hone wali hai"),
        *("main apna password bhool gaya hoon, kya karun", "aaj raat ko khane mein kya banau"),
        *("mere liye subah saat baje ka alarm set karo", "mujhe apne bhai ko message bhejna hai"),
        *("yeh gaana band karo aur koi aur lagao", "kya main apna pata badal sakta hoon"),
    ]
    draw = random.Random(0)
    samples = rows(*(". ".join(draw.sample(hinglish, 3)) for _ in range(100)))
    assert {*map(detect_language, samples)} != {"unknown"} == {*detect_languages(samples)}
