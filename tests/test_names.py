"""Experts' names. The sentences here are model-written."""

from dataclasses import replace
from itertools import product

import pytest
from tiny import DEMO_ROWS

from router_core.bundle.naming import Contrast, cluster_titles, name_from, unique_names
from router_core.data.sample import StudySample


def row(question, **fields):
    values = {"answer": "ok", "sample_id": question, "source": "file", "split": "train", "unit": question}
    return StudySample(question=question, **values | fields)


def names(clusters):
    return {key: name_from(title) for key, title in cluster_titles(clusters).items()}


def demo(**changes):
    clusters = {}
    for found in DEMO_ROWS:
        fields = {key: found[key] for key in ("answer", "language", "topic")} | {"unit": found["group"]}
        clusters.setdefault(found["topic"], []).append(row(found["question"], **fields | changes))
    return clusters


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("मौसम", "मौसम"),
        ("வானிலை அறிக்கை", "வானிலை-அறிக்கை"),
        ("ข่าววันนี้", "ข่าววันนี้"),
        ("ශ්\u200dරී", "ශ්\u200dරී"),
        ("Cafe\u0301 & Bar", "café-bar"),
        ("İstanbul", "istanbul"),
        ("ΚΑΙΡΌΣ", "καιρός"),
        ("../a b\n<c>", "a-b-c"),
        ("\u2764\ufe0f", ""),
        ("a" * 39 + "मौ", "a" * 39),
    ],
)
def test_a_name_keeps_its_marks_and_is_cut_between_graphemes(title, name):
    assert name_from(title) == name


def test_names_avoid_each_other_and_reserved_ones():
    assert unique_names(["Auto", "x", "x", "?"], {"auto"}) == ["auto-2", "x", "x-2", "expert"]


@pytest.mark.parametrize(
    ("frames", "subjects"),
    [
        (["please tell me the {} for {}", "what is the {} on {}"], ["weather", "balance", "timetable"]),
        (["मुझे {} के बारे में बताओ {}", "क्या {} की जानकारी है {}"], ["मौसम", "संगीत", "रेलगाड़ी"]),
        (["请告诉我{}的情况{}", "我想查{}怎么样{}", "{}呢{}"], ["天气预报", "余额", "火车票"]),
        (["{}を教えてください{}", "今日の{}はどうですか{}"], ["天気予報", "タクシー", "残高"]),
        (["ช่วยบอก{}หน่อย{}", "อยากรู้{}ตอนนี้{}", "{}เป็นไง{}"], ["สภาพอากาศ", "ยอดเงิน", "รถไฟ"]),
    ],
)
def test_the_subject_wins_over_stop_words_in_any_script(frames, subjects):
    clusters = {s: [row(frame.format(s, n)) for frame, n in product(frames, range(9))] for s in subjects}
    assert names(clusters) == {subject: subject for subject in subjects}


def test_translated_data_is_named_in_one_language():
    clusters = demo(topic=None)
    english = " ".join(found["question"].lower() for found in DEMO_ROWS if found["language"] == "en")
    found = names(clusters)
    for topic, word in {
        "weather": "weather",
        "music": "music",
        "banking": "account",
        "travel": "train",
    }.items():
        assert word in found[topic].split("-")
        assert all(part in english for part in found[topic].split("-"))


def test_endpoints_name_a_cluster_without_topics():
    clusters = demo(topic=None, format="call")
    assert names(clusters)["banking"].startswith("bank-")
    clusters["banking"] = [own for own in clusters["banking"] if "block" in own.answer]
    assert names(clusters)["banking"] == "bank_block_card"


def test_clusters_of_one_topic_are_told_apart_by_words_or_language():
    clusters = demo()
    travel = clusters.pop("travel")
    clusters["hotels"] = [own for own in travel if "hotel" in own.answer]
    clusters["trains"] = [own for own in travel if "train" in own.answer]
    found = names(clusters)
    assert found["weather"] == "weather"
    assert found["hotels"].startswith("travel-") and "hotel" in found["hotels"]
    assert found["trains"].startswith("travel-") and "train" in found["trains"]
    by_language = {code: [own for own in travel if own.language == code] for code in ("en", "de")}
    assert names(by_language) == {"en": "travel-en", "de": "travel-de"}


def test_one_persons_words_reach_no_name():
    clusters = demo(topic=None)
    secret = [row(f"Zebulon Quixote {n}", language="en", topic="Zebulon's case") for n in range(40)]
    clusters["own"] = [replace(own, unit=f"chat {n % 2}") for n, own in enumerate(secret)]
    assert (names(clusters)["own"], Contrast(clusters).words("own", 10)) == ("file", [])
    clusters["own"] = [replace(own, topic=None) for own in secret]
    assert "zebulon" in names(clusters)["own"]
