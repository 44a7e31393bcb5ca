"""The layouts of fine-tuning data, with no mapping."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import write_jsonl

from router_core import InputError, Sample, read_samples
from router_core.inference.chat import split_chat


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, HI, HELLO = turn("system", "Be kind."), turn("user", "Hi"), turn("assistant", "Hello")
ASK, SAY = turn("user", "Why?"), turn("assistant", "So.")
PLAIN, LONG = Sample("Why?", "So."), Sample("Why?", "So.", history=[SYSTEM, HI, HELLO])
COLOURS = Sample("Sky?", "blue", "mcq", choices=["red", "blue"])
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
CALLING = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
CALLED = Sample(
    "Why?", json.dumps(CALL, ensure_ascii=False), "call", tools=[{"name": "weather"}], message=CALLING
)
TOOL_CALL = {"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
SPOKEN = {"system": "system", "user": "human", "assistant": "gpt"}
SHAPES = [
    ({"prompt": "Why?", "completion": "So."}, PLAIN),
    ({"prompt": "Add.", "input": "1, 2", "output": "3"}, Sample("Add.\n\n1, 2", "3")),
    (
        {"context": ["A.", "B."], "question": "Who?", "answers": {"text": ["A"]}},
        Sample("A.\n\nB.\n\nWho?", "A"),
    ),
    ({"prompt": json.dumps([ASK]), "completion": json.dumps([SAY])}, PLAIN),
    ({"prompt": "Why?", "completion": [SAY]}, PLAIN),
    ({"context": "", "prompt": [ASK], "completion": SAY}, PLAIN),
    ({"messages": [ASK], "answer": "So."}, PLAIN),
    ({"question": "Sky?", "options": ["A. red", "B. blue"], "answer": "B. blue"}, COLOURS),
    ({"question": "Sky?", "A)": "red", "B)": "blue", "answer": "B"}, COLOURS),
    ({"question": "Sky?", "Answer 1": "red", "Answer 2": "blue", "Correct answer": "2"}, COLOURS),
    ({"input": "Why?", "output": "So."}, PLAIN),
    ({"instruction": "Why?", "input": "", "output": "So.", "text": "### Why? ### So."}, PLAIN),
    ({"instruction": "Add.", "input": "1, 2", "output": "3"}, Sample("Add.\n\n1, 2", "3")),
    ({"instruction": "Who?", "context": "Ada ran.", "response": "Ada"}, Sample("Ada ran.\n\nWho?", "Ada")),
    ({"system": "Be kind.", "instruction": "Why?", "output": "So.", "history": [["Hi", "Hello"]]}, LONG),
    ({"messages": [SYSTEM, HI, HELLO | {"weight": 0}, ASK, SAY]}, LONG),
    ({"messages": json.dumps([turn("user", [{"type": "text", "text": "Why?"}]), SAY])}, PLAIN),
    ({"prompt": "Hi", "messages": [ASK, SAY, HI, HELLO | {"weight": 0}]}, PLAIN),
    ({"prompt": [SYSTEM, HI, HELLO, ASK], "completion": [SAY]}, LONG),
    (
        {
            "conversations": [
                {"from": SPOKEN[t["role"]], "value": t["content"]} for t in (SYSTEM, HI, HELLO, ASK)
            ],
            "answer": "So.",
        },
        LONG,
    ),
    ({"messages": [ASK, turn("assistant", None, tool_calls=[TOOL_CALL])], "tools": CALLED.tools}, CALLED),
    (
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": json.dumps(CALL)},
            ],
            "tools": json.dumps(CALLED.tools),
        },
        CALLED,
    ),
    ({"question": "Sky?", "options": ["red", "blue"], "answer": "B"}, COLOURS),
    ({"question": "Sky?", "options": {"A": "red", "B": "blue"}, "answer": "B. blue"}, COLOURS),
    (
        {"question": "Sky?", "choices": {"label": ["1", "2"], "text": ["red", "blue"]}, "answerKey": "2"},
        COLOURS,
    ),
    ({"Question": "Sky?", "A": "red", "B": "blue", "C": "", "Answer": "b"}, COLOURS),
    ({"Question": "Sky?", "Option 1": "red", "Option 2": "blue", "Correct Answer": "blue"}, COLOURS),
    (
        {"question": "Sky?", "choice_a": "red", "choice_b": "blue", "correct": "B", "solution": "Air."},
        COLOURS,
    ),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_a_usual_shape_needs_no_mapping(tmp_path, row, expected):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read_samples(write_jsonl(tmp_path / "a.jsonl", [row])) == [expected]
    assert read_samples(tmp_path / "a.parquet") == [expected]


def test_a_chat_can_give_only_its_replies_to_users_and_says_what_is_unused(tmp_path, caplog):
    calling = turn("assistant", None, tool_calls=[TOOL_CALL])
    chat = [ASK, calling, turn("tool", "rain", tool_call_id="1"), SAY, HI, HELLO, turn("user", "Bye")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}, {"messages": [SYSTEM, ASK]}])
    (last,) = read_samples(path, turns="last")
    assert (last.question, last.answer, last.history[1]["tool_calls"][0]["function"]) == ("Hi", "Hello", CALL)
    assert split_chat(chat[:5]) == (last.history, last.question, [])  # a server renders it as training did
    assert "1 row truncated (line 1): the turns after" in caplog.text
    assert "1 row skipped (line 2): no user turn has an assistant's reply" in caplog.text

    first, second = read_samples(path, turns="user")
    assert (first.answer, second.history) == (CALLED.answer, last.history)
    assert first.group == second.group is not None


def test_a_server_keeps_a_clients_text_as_text_and_refuses_a_picture():
    tagged = turn("assistant", '<think>a</think><tool_call>{"name": "f"}</tool_call>')
    assert split_chat([HI, tagged, ASK])[0] == [HI, tagged]
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "x"}}]
    with pytest.raises(InputError, match="text parts"):
        split_chat([turn("user", content)])


def test_what_was_understood_is_said(tmp_path, caplog):
    with caplog.at_level("INFO"):
        read_samples(
            write_jsonl(tmp_path / "a.jsonl", [{"instruction": "i", "input": "", "output": "o", "x": 1}])
        )
    assert "a: question from instruction + input; answer from output; columns not used: x" in caplog.text


def test_one_file_may_mix_shapes_or_wrap_its_rows(tmp_path):
    rows = [row for row, expected in SHAPES if expected == PLAIN] + [{"Question": "Why?", "ANSWER": "So."}]
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "data": rows}))
    assert read_samples(write_jsonl(tmp_path / "a.jsonl", rows)) == [PLAIN] * len(rows)
    assert read_samples(tmp_path / "a.json") == [PLAIN] * len(rows)


@pytest.mark.parametrize("answer", ["E", "B"])
def test_an_answer_that_names_no_option_is_a_malformed_row(tmp_path, answer):
    rows = [{"question": "q", "choices": ["x", "", "z"], "answer": letter} for letter in ("A", answer, "C")]
    with pytest.raises(InputError, match=r"line 2: .*names none.*max_bad_rows"):
        read_samples(path := write_jsonl(tmp_path / "a.jsonl", rows))
    assert [sample.answer for sample in read_samples(path, max_bad_rows=0.5)] == ["x", "z"]
