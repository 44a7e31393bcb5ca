"""Which answer counts where rows have the same prompt, and which split a new row gets."""

from dataclasses import replace

import pytest
from tiny import write_jsonl

from router_core import InputError
from router_core.bundle.ledger import Ledger, TrainedWith
from router_core.data.source import SourceConfig
from tasks.stages.data.samples import Samples

OLD = [{"question": f"What about the number {n}?", "answer": "old"} for n in range(100)]
VARIED = [{"question": "Tell me a joke, please", "answer": answer} for answer in ("one", "two")]


@pytest.fixture
def read(tmp_path):
    def samples(*files, known=None):
        paths = [write_jsonl(tmp_path / f"file{number}.jsonl", rows) for number, rows in enumerate(files)]
        return Samples.of([SourceConfig(path=str(path)) for path in paths], 0, known)

    return samples


@pytest.fixture
def ledger(read):
    return Ledger(recipe=TrainedWith()).with_rows(read(OLD + VARIED).rows, {})


def logged(question, answer, day=1, **about):
    metadata = {"system_fingerprint": "fp", "time": f"2026-01-0{day}", **about}
    return {"id": f"{answer}{day}", "question": question, "answer": answer, "metadata": metadata}


def found(samples, question):
    return sorted((row.answer, row.split) for row in samples.rows if row.question == question)


def of_split(read, split):
    return next(row.question for row in read(OLD + VARIED).rows if row.split == split and row.answer == "old")


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("same_file", [True, False])
def test_a_later_answer_replaces_the_earlier_and_is_learned(read, ledger, split, same_file):
    question = of_split(read, split)
    later = [{"question": question, "answer": answer} for answer in ("wrong too", "new")]
    files = [OLD + VARIED + later] if same_file else [OLD + VARIED, later]
    samples = read(*files, known=ledger)
    assert found(samples, question) == [("new", "train")] and len(samples.revision.replaced) == 2
    assert samples.revision.released == (split == "test") and len(found(samples, VARIED[0]["question"])) == 2
    assert len(found(read(*files), question)) == 3  # a fresh run cannot tell them from varied answers

    cleaned = [row for row in OLD if row["question"] != question] + later[1:]
    assert found(read(cleaned, known=ledger.with_rows(samples.rows, {})), question) == [("new", "train")]


def test_a_held_out_row_stays_so_if_it_is_edited_repeated_or_pinned(read, ledger):
    row = {"question": (question := of_split(read, "test")), "answer": "new"}
    edited = [row if old["question"] == question else old for old in OLD]
    assert found(read(edited, known=ledger), question) == [("new", "test")]
    assert found(read(OLD, [row | {"split": "test"}], known=ledger), question) == [("new", "test")]
    assert found(read(OLD, OLD, known=ledger), question) == [("old", "test")] * 2


def test_every_new_row_is_learned_unless_its_file_holds_it_out(read, ledger):
    new = [{"question": f"And the letter {n}?", "answer": "new"} for n in range(50)]
    samples = read(OLD, [new[0] | {"split": "test"}, *new[1:]], known=ledger)
    assert [row.question for row in samples.rows if row.answer == "new" and row.split != "train"] == [
        new[0]["question"]
    ]
    assert {row.split for row in read(new, known=ledger).rows} == {"train", "validation", "test"}


@pytest.mark.parametrize("retrains", [True, False])
@pytest.mark.parametrize(
    ("log", "counts"),
    [
        ([{"handover": "unsure"}], "old"),
        ([{"feedback": "good"}], "old"),
        ([{"feedback": "correction"}, {"handover": "far", "day": 2}], "reply 0"),
        ([{"feedback": "correction", "day": 3}, {"feedback": "correction", "day": 2}], "reply 0"),
    ],
)
def test_the_log_replaces_a_files_answer_only_with_a_correction(read, ledger, log, counts, retrains):
    question = of_split(read, "train")
    rows = [logged(question, f"reply {number}", **about) for number, about in enumerate(log)]
    assert found(read(rows, OLD, known=ledger if retrains else None), question) == [(counts, "train")]


def test_with_an_earlier_ledger_only_another_file_replaces_an_answer(read, ledger):
    question = of_split(read, "train")
    later = [{"question": question, "answer": "new"}]
    samples = read(OLD + VARIED, later, known=ledger.model_copy(update={"varied": None}))
    assert found(samples, question) == [("new", "train")] and len(found(samples, VARIED[0]["question"])) == 2


def test_a_workspace_with_another_reading_of_the_files_stops_the_run(read, monkeypatch):
    samples = read([{"question": "q", "answer": "a"}])
    monkeypatch.setattr(Samples, "load", lambda *_: stored)
    stored = samples.rows
    samples.check_stored(None)
    stored = [replace(row, answer="a</s>") for row in stored]
    with pytest.raises(InputError, match="another --workspace"):
        samples.check_stored(None)
