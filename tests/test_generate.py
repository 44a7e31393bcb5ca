"""`funnel-router generate`."""

import json
import tracemalloc

import pytest
from data_files import dialects
from tiny import DEMO_ROWS, write_jsonl

from router_core import InputError, Router
from router_core.data.prompts import PromptSource, read_prompts
from router_core.errors import EngineError
from router_core.serving import batch

QUESTIONS = [row["question"] for row in DEMO_ROWS[::97]]
ASKED = [{"role": "user", "content": "Why?"}]


def requests(path, **reading):
    rows = read_prompts(PromptSource.parse({"path": str(path), **reading}))
    return [
        str(row.request) if isinstance(row.request, InputError) else row.request["messages"] for row in rows
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "Why?", "note": "kept"},
        {"question": "Why?", "answer": "Because.", "label": False},
        {"instruction": "Why?", "output": ["a", "b"], "response": "c"},
        {"messages": ASKED},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]},
        {"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]},
        {"request": {"messages": ASKED}, "response": {"error": {"message": "busy"}}},
        {"prompt": "Why?", "chosen": "Because.", "rejected": "No."},
    ],
)
def test_a_prompt_is_found_with_or_without_an_answer(tmp_path, row):
    assert requests(write_jsonl(tmp_path / "a.jsonl", [row])) == [ASKED]


def test_every_format_gives_the_prompt_that_training_would(tmp_path):
    row = {"system": "Be brief.", "context": "It rains.", "question": "Wet?", "A": "yes", "B": "no"}
    user = {"role": "user", "content": "It rains.\n\nWet?\nA. yes\nB. no"}
    for path in dialects(tmp_path, [row]):
        assert requests(path) == [[{"role": "system", "content": "Be brief."}, user]], path


def test_a_file_without_a_question_column_is_refused_and_the_advice_works(tmp_path):
    (path := tmp_path / "a.csv").write_text("utterance\nWhy?\n")
    with pytest.raises(InputError, match="--column question=NAME"):
        requests(path)
    assert requests(path, columns={"question": "utterance"}) == [ASKED]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_reading_holds_only_some_rows(tmp_path, suffix, monkeypatch):
    for module in ("prompts", "rows"):
        monkeypatch.setattr(f"router_core.data.{module}.LOOK_AHEAD", 20)

    def peak(count):
        line = '{"question": "TEXT"}\n' if suffix == "jsonl" else "TEXT\n"
        (path := tmp_path / f"a.{suffix}").write_text(
            "question\n" * (suffix == "csv")
            + line.replace("TEXT", "?" * 40_000) * count  # far above other threads' memory
        )
        tracemalloc.start()
        assert sum(1 for _ in read_prompts(PromptSource(path=str(path)))) == count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(500) < 1.5 * peak(100)


@pytest.fixture
def generate(cli, shared, tmp_path):
    rows = [{"id": n, "question": question, "answer": "gold"} for n, question in enumerate(QUESTIONS)]
    rows[2]["question"], rows[3]["question"] = "", "long " * 3000
    path = write_jsonl(tmp_path / "in.jsonl", rows)
    path.write_text(path.read_text() + "{broken\n")

    def run(name, *flags):
        cli("generate", shared / "bundle", path, "--out", tmp_path / name, "--max-reply-tokens=6", *flags)
        return [*map(json.loads, (tmp_path / name).read_text().splitlines())]

    return run


def test_each_row_gets_its_line_in_order_and_a_bad_one_its_error(generate, shared):
    *lines, broken = generate("out.jsonl", "--max-requests=3")
    assert [(line["id"], line["input_answer"]) for line in lines] == [(n, "gold") for n in range(len(lines))]
    assert "line 3: it has no question" in lines[2]["error"] and "longer than" in lines[3]["error"]
    assert "not JSON" in broken["error"] and broken["answer"] is None
    del lines[2:4]
    replies = Router.load(shared / "bundle").generate([line["question"] for line in lines], max_new_tokens=6)
    assert len({line["expert"] for line in lines}) > 1
    assert [(line["expert"], line["answer"], line["finish_reason"]) for line in lines] == [
        (reply.route.expert, reply.text, reply.finish_reason) for reply in replies
    ]
    assert {line["expert"] for line in generate("forced.jsonl", "--expert=base")} == {"base", None}


def test_a_stopped_run_goes_on_and_ends_with_the_same_file(generate, tmp_path, monkeypatch):
    whole, answer, asked = generate("whole.jsonl"), batch._answer, []

    def failing(served, request):
        asked.append(request["messages"][0]["content"])
        if asked[-1] == QUESTIONS[6] and asked.count(QUESTIONS[6]) == 1:
            raise EngineError("gone")
        return answer(served, request)

    monkeypatch.setattr(batch, "_answer", failing)
    with pytest.raises(EngineError):
        generate("out.jsonl")
    (partial,) = tmp_path.glob("out.jsonl*")
    partial.write_bytes(partial.read_bytes() + b'{"id": 6, "que')
    assert generate("out.jsonl") == whole
    assert asked.count(QUESTIONS[5]) == 1 and not partial.exists()


@pytest.mark.parametrize("name", ["in.jsonl", "link.jsonl", "out.csv"])
def test_it_replaces_no_file(generate, tmp_path, name):
    (tmp_path / "link.jsonl").symlink_to("nowhere")
    before = (tmp_path / "in.jsonl").read_bytes()
    with pytest.raises(InputError, match=r"exists already|ends in \.jsonl"):
        generate(name)
    assert (tmp_path / "in.jsonl").read_bytes() == before and len([*tmp_path.iterdir()]) == 2


def test_two_runs_do_not_write_one_file(tmp_path):
    with (
        batch.resumed(tmp_path / "a"),
        pytest.raises(InputError, match="Another"),
        batch.resumed(tmp_path / "a"),
    ):
        pass
