import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest

from router_core import InputError, Sample, read_samples
from router_core.data.splits import draw_samples
from router_core.data.units import units_of


def rows(count, prefix="q", group_size=0):
    return [
        Sample(f"{prefix}{i}", "a", group=f"g{i // group_size}" if group_size else None) for i in range(count)
    ]


def splits(sources, seed=0, **limits):
    return {sample.sample_id: sample.split for sample in draw_samples(sources, limits, seed)}


def test_each_source_is_split_eight_one_one():
    drawn = draw_samples({"a": rows(5000), "b": rows(5000, "r", group_size=2)}, {}, 0)
    sizes = Counter((sample.source, sample.split) for sample in drawn)
    for source in "ab":
        shares = [sizes[source, split] / 5000 for split in ("train", "validation", "test")]
        assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_groups_and_repeated_questions_share_a_split_across_sources():
    sources = {
        "a": [Sample(f"Question {i}", str(i), group=f"g{i}") for i in range(200)],
        "b": [Sample(f" question  {i}", str(i), group=f"h{i}") for i in range(200)],
        "c": [Sample(f"Frage {i}", str(i), group=f"h{i}") for i in range(200)],
    }
    by_chain = defaultdict(set)
    for sample in draw_samples(sources, {}, 0):
        by_chain[sample.answer].add(sample.split)
    assert {len(found) for found in by_chain.values()} == {1}
    assert set.union(*by_chain.values()) == {"train", "validation", "test"}


def test_the_seed_matters_and_row_order_does_not():
    samples = rows(300, group_size=3) + rows(50)
    shuffled = random.Random(0).sample(samples, len(samples))
    assert draw_samples({"a": samples}, {"a": 100}, 0) == draw_samples({"a": shuffled}, {"a": 100}, 0)
    assert splits({"a": samples}, seed=0) != splits({"a": samples}, seed=1)


def test_appending_moves_no_old_row():
    old = rows(300, group_size=3)
    new = [
        *rows(100, "fresh"),
        *(Sample(f"translation {i}", "a", group=f"g{i}") for i in range(100)),
        *(Sample(f"q{3 * i}", "again") for i in range(100)),
        *(Sample(f"q{3 * i}", "in a later group", group=f"g{100 + i}") for i in range(100)),
    ]
    assert splits({"a": old}).items() <= splits({"a": old + new}).items()


def test_a_limit_samples_the_whole_file_and_moves_nothing():
    sources = {"a": rows(1000), "b": rows(10, "r")}
    drawn = draw_samples(sources, {"a": 100, "b": 100}, 0)
    assert Counter(sample.source for sample in drawn) == {"a": 100, "b": 10}
    assert max(int(sample.question[1:]) for sample in drawn) > 900
    assert splits(sources, a=100).items() <= splits(sources).items()


def test_no_row_is_lost_to_a_repeated_id_or_a_duplicate():
    samples = [Sample("q", "a", id="1"), Sample("r", "a", id="1"), Sample("s", "a", id="2"), *rows(1) * 3]
    found = splits({"a": samples, "b": samples})
    assert len(found) == 12
    assert "b:2" in found


def test_own_splits_are_kept_and_may_not_leak(caplog):
    samples = [replace(s, split="test") if i % 2 else s for i, s in enumerate(rows(40, group_size=2))]
    assert set(splits({"a": samples}).values()) == {"test"}
    with pytest.raises(InputError, match=r"'new' is in the train split.*test split"):
        splits({"a": [*samples, Sample("new", "b", group="g0", split="train")]})
    repeat = {"a": [*samples, Sample("Q1?", "b", split="train"), Sample("other", "b", id="o", split="train")]}
    assert [name for name, split in splits(repeat).items() if split != "test"] == ["a:o"]
    assert "1 rows repeat a question of the validation or test split" in caplog.text
    with pytest.raises(InputError, match=r"'q1' is in the train split.*test split"):
        draw_samples({"a": [*samples, Sample("q1", "b", split="train")]}, {}, 0, "questions")


def test_real_translations_neither_leak_nor_move(real_data):
    samples = read_samples(real_data / "benchmarks/calls.jsonl")
    drawn = draw_samples({"calls": samples}, {}, 0)
    for tie in (lambda s: s.group, lambda s: s.question):
        assert len({(tie(s), s.split) for s in drawn}) == len({tie(s) for s in drawn})
    assert splits({"calls": samples[:3000]}).items() <= splits({"calls": samples}).items()


def chat_rows(name, questions, grouped=True):
    """One sample per turn. `topic` records the conversation."""
    history = []
    for question in questions:
        yield Sample(question, "Sure.", history=history, topic=name, group=name if grouped else None)
        history = [*history, {"role": "user", "content": question}, {"role": "assistant", "content": "Sure."}]


def restyled(text, draw):
    words = [draw.choice([str.upper, str.title, str.lower])(word) for word in text.split()]
    return (
        draw.choice(["", "¿", " "])
        + draw.choice([" ", ", ", "  "]).join(words)
        + draw.choice(["", "?", "。"])
    )


@pytest.mark.parametrize("seed", range(8))
def test_no_conversation_or_near_duplicate_is_in_two_splits(seed):
    draw, samples = random.Random(seed), []
    for n in range(1000):
        own, name = f"wie spät ist es in Stadt {n}", f"c{n}"
        if n % 2:
            samples += [Sample(restyled(own, draw), "a", topic=name) for _ in range(draw.randint(1, 3))]
            continue
        opening = draw.choice([[], ["Hi"], ["Hello, I need some help with my order."]])
        questions = [*opening, own, *draw.choices(["Yes", "No", "Thanks!"], k=draw.randint(0, 3))]
        samples += chat_rows(name, questions)
        if draw.random() < 0.3:  # a second copy of the chat, typed differently
            copy = chat_rows(f"copy{n}", [restyled(question, draw) for question in questions])
            samples += [replace(sample, topic=name) for sample in copy]
    drawn = draw_samples({"a": draw.sample(samples, len(samples))}, {}, seed)

    assert len({(s.topic, s.unit, s.split) for s in drawn}) == len({s.unit for s in drawn}) == 1000
    sizes = Counter(sample.split for sample in drawn)
    shares = [sizes[split] / len(drawn) for split in ("train", "validation", "test")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.04)
    released = draw_samples({"a": samples}, {}, seed, "questions")
    assert len({(s.topic, s.split) for s in released}) > 1000


def test_turns_without_a_group_are_linked_by_their_history():
    samples = [s for n in range(50) for s in chat_rows(str(n), [f"q{n}", "Yes", "Yes"], grouped=False)]
    assert len({(s.topic, unit) for s, unit in zip(samples, units_of(samples), strict=True)}) == 50
    assert len(set(units_of(samples))) == 50


@pytest.mark.parametrize(("opening", "units"), [("Hi", 3), ("Why is the sky blue at noon?", 1)])
def test_a_real_opening_question_links_its_chats_and_a_greeting_does_not(opening, units):
    assert len(set(units_of([s for n in "abc" for s in chat_rows(n, [opening, n])]))) == units


def test_a_stock_question_about_different_material_links_nothing():
    about = [
        Sample("Summarise the text.", "a", history=[{"role": "system", "content": f"{n}"}]) for n in range(20)
    ]
    options = [Sample("Which of these is true?", "x", "mcq", choices=["x", f"{n}"]) for n in range(20)]
    shuffled = [replace(sample, choices=sample.choices[::-1]) for sample in options]
    assert len(set(units_of(about + options + shuffled))) == 40


@pytest.mark.parametrize("count", [3, 7, 12, 40])
def test_a_small_file_has_rows_in_every_split(count):
    for seed in range(30):
        sizes = Counter(splits({"a": rows(count)}, seed).values())
        assert len(sizes) == 3 and min(sizes.values()) >= count // 20


def test_real_dialogues_stay_whole_and_apart(real_data):
    drawn = draw_samples({"a": read_samples(real_data / "benchmarks/dialogues.jsonl")}, {}, 0)
    assert len({(sample.group, sample.unit) for sample in drawn}) == 320
    assert len({sample.unit for sample in drawn}) >= 300


@pytest.mark.parametrize("answer", ["Ada {}", "The author of that one is writer {}."])
def test_a_pair_is_one_unit_under_any_system_prompt(answer):
    systems = [[], *([{"role": "system", "content": f"Today is March {day}."}] for day in range(12))]
    samples = [Sample(f"Who wrote {n}?", answer.format(n), history=own) for n in range(30) for own in systems]
    units = units_of(samples)
    assert len(set(units)) == len({(s.question, unit) for s, unit in zip(samples, units, strict=True)}) == 30


def test_a_question_after_a_greeting_is_linked_to_the_same_question_without_one():
    openings = [[], ["Hi"], ["Hello!"]]
    chats = [[*opening, f"How do I reset router number {n}?"] for n in range(30) for opening in openings]
    assert len(set(units_of([s for n, chat in enumerate(chats) for s in chat_rows(str(n), chat)]))) == 30


def test_an_operator_is_not_punctuation():
    assert len(set(units_of([Sample(text, "a") for text in ("6-2", "6 - 2?", "6*2", "6/2", "62")]))) == 4
