"""Which rows count as changed, which experts that retrains, and when two bundles differ."""

from dataclasses import replace

import pytest

from router_core import Sample
from router_core.bundle.ledger import Ledger, TrainedWith
from router_core.data.known_rows import keep_splits, prompt_part, row_hash
from router_core.data.splits import draw_samples
from router_core.evaluation.comparison import Comparison, Pair
from router_core.retraining.changes import find_changes, reasons_to_start_afresh
from tasks.stages.experts.branches import steps_and_replay


def hashes(topic, count, answer="a"):
    return [row_hash(Sample(f"{topic} {number}", answer)) for number in range(count)]


def ledger_of(learned):
    train = [row for rows in learned.values() for row in rows]
    return Ledger(
        recipe=TrainedWith(), splits={"train": train, "validation": [], "test": []}, learned=learned
    )


@pytest.mark.parametrize(
    ("sizes", "retrained"),
    [((200, 200, 200), []), ((220, 201, 200), ["a", "b"]), ((200, 200, 199), ["c"]), ((200, 200, 0), [])],
)
def test_the_experts_to_retrain(sizes, retrained):
    ledger = ledger_of({name: hashes(name, 200) for name in "abc"})
    rows = {name: hashes(name, size) for name, size in zip("abc", sizes, strict=True)}
    changes = find_changes(ledger, {name: name for name in "abc"}, rows)
    assert [name for name, change in changes.items() if change.is_due] == retrained


def test_a_correction_that_another_expert_gets_does_not_retrain_the_first():
    ledger = ledger_of({"a": hashes("a", 3), "b": hashes("b", 3)})
    rows = {"a": hashes("a", 3)[1:], "b": [*hashes("b", 3), *hashes("a", 1, "other")]}
    changes = find_changes(ledger, {"a": "a", "b": "b"}, rows)
    assert (changes["a"].is_due, changes["b"].is_due) == (False, True)


def test_new_corrected_and_removed_rows_are_told_apart():
    ledger = ledger_of({"a": hashes("a", 10)})
    rows = [*hashes("a", 2, "beats"), *hashes("a", 7)[2:], *hashes("new", 4)]
    assert find_changes(ledger, {"a": "a"}, {"a": rows})["a"].summary == "4 new, 2 corrected, 3 removed"


def test_a_row_keeps_its_split_through_a_correction_an_absence_and_another_seed():
    def drawn(samples, seed):
        return draw_samples({"s": samples}, {}, seed)

    samples = [Sample(f"What about the number {number}?", "a") for number in range(200)]
    first = drawn(samples, 0)
    ledger = Ledger(recipe=TrainedWith()).with_rows(first, {})
    ledger = ledger.with_rows(keep_splits(drawn(samples[:50], 1), ledger.splits), {})
    repeats = [replace(sample, question=sample.question.upper()) for sample in samples]
    later = drawn([*(replace(sample, answer="b") for sample in samples), *repeats], 1)
    split_of = {row.question.upper(): row.split for row in first}
    assert any(row.split != split_of[row.question.upper()] for row in later)
    assert all(row.split == split_of[row.question.upper()] for row in keep_splits(later, ledger.splits))


@pytest.mark.parametrize(
    ("later", "unfit", "reasons"),
    [(100, 3, 0), (100, 30, 1), (10, 10, 0), (501, 0, 1), (600, 200, 2)],
)
def test_when_a_fresh_start_is_better(later, unfit, reasons):
    assert len(list(reasons_to_start_afresh(1000, hashes("x", later), set(hashes("x", unfit))))) == reasons


@pytest.mark.parametrize(
    ("lost", "won", "tied", "verdict"),
    [
        (0, 0, 100, "no clear difference"),
        (10, 8, 100, "no clear difference"),
        (8, 0, 1000, "loses to"),  # one broken expert among many
        (0, 8, 100, "beats"),
        (6, 0, 0, "loses to"),
        (3, 0, 0, "too few"),  # but enough to keep the old bundle
        (1, 0, 4, "too few"),
    ],
)
def test_the_verdict_on_two_bundles(lost, won, tied, verdict):
    scores = [(1, 0)] * lost + [(0, 1)] * won + [(1, 1)] * tied
    found = Comparison.of([Pair(*pair, str(n)) for n, pair in enumerate(scores)])
    assert verdict in found.sentence("A", "B") and found.is_worse == (lost > 1 and not won)


@pytest.mark.parametrize("greeting", ["Hello!", "Hello, customer {}!"])
def test_a_stock_opening_does_not_pull_chats_into_one_split(greeting):
    def chats(count):
        samples = []
        for n in range(count):
            opening = Sample("Hi", greeting.format(n), group=f"g{n}")
            samples += [
                opening,
                Sample(f"Where is order number {n}?", "Here.", history=opening.turns, group=f"g{n}"),
            ]
        return draw_samples({"s": samples}, {}, 0)

    ledger = Ledger(recipe=TrainedWith()).with_rows(chats(200), {})
    assert keep_splits(chats(300), ledger.splits) == chats(300)


def test_an_added_expert_takes_over_the_rows_that_fitted_none():
    rows = draw_samples({"s": [Sample(f"Question number {n}?", "a") for n in range(100)]}, {}, 0)
    train = [row for row in rows if row.split == "train"]
    ledger = Ledger(recipe=TrainedWith()).with_rows(train[:50], {"c0": map(row_hash, train[:50])})
    ledger = ledger.with_rows(train, ledger.learned)
    unfit = [replace(train[49], split="test"), replace(train[50], split="test"), *train[51:]]
    added = ledger.with_expert("c1", unfit)
    assert ledger.later and not added.later and added.splits["test"] == [prompt_part(row_hash(train[50]))]
    assert (
        added.learned["c1"] == sorted(map(row_hash, train[51:]))
        and prompt_part(row_hash(train[49])) in added.splits["train"]
    )


@pytest.mark.parametrize(
    ("new", "old", "merged", "steps", "replay"),
    [
        (40, 800, False, 30, 0.5),
        (1, 800, False, 8, 61 / 64),
        (0, 800, False, 100, 1),
        (8, 776, True, 100, 0.97),
    ],
)
def test_the_length_of_a_retraining(new, old, merged, steps, replay):
    assert steps_and_replay(new, old, 3, 8, merged) == (steps, pytest.approx(replay))
