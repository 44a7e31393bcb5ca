"""Logs and vendors' formats, and what happens to a structure that is not known."""

import copy
import json
import random

import pytest
from data_files import CASES, answers, bot, load, load_everywhere, load_rows, system, user

from router_core import InputError

EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_reported_file_gives_its_right_value(name):
    expected = dict(EXPECTED[name])
    if "names" in expected:
        with pytest.raises(InputError, match=expected["names"]):
            load(CASES / name)
        assert answers(load(CASES / name, unwrap=True)) == ["Istanbul", "iron"]
        return
    first, *_ = samples = load(CASES / name, **expected.pop("options", {})).samples
    if wanted := expected.pop("second_tool_result_contains", None):
        assert wanted in samples[1].tool_turns[-1]["content"]
    found = {f"first_{field}": value for field, value in vars(first).items()}
    found |= {
        "samples": len(samples),
        "last_answer": samples[-1].answer,
        "first_has_tools": bool(first.tools),
    }
    found["first_system"] = first.history and first.history[0]["content"]
    assert {key: found[key] for key in expected} == expected


class Chat:
    """A system prompt, a question in two parts, a call after thinking, its result, and a reply."""

    def __init__(self, seed):
        draw = random.Random(seed)
        words = ["bell", "Größe", "车", "it's", '"so"', "1.50", "{x}", "[y]", "null", "a\nb"]
        texts = [f"Say {' '.join(draw.sample(words, 3))} {n}." for n in range(7)]
        self.system, *self.asked, self.thought, self.reply, argument, value = texts
        self.arguments, self.result = {"item": argument, "count": draw.randrange(9)}, {"found": value}
        self.result_text = json.dumps(self.result, ensure_ascii=False)
        self.schema = {"type": "object", "properties": {"item": {"type": "string"}}}
        self.about = {"name": "stock", "description": "Counts."}
        self.function = self.about | {"parameters": self.schema}

    def blocks(self, kind="text"):
        return [{"type": kind, "text": text} if kind else {"text": text} for text in self.asked]


def chat_completions(c):
    call = {
        "id": "k1",
        "type": "function",
        "function": {"name": "stock", "arguments": json.dumps(c.arguments)},
    }
    turns = [system(c.system), user(c.blocks()), bot(None, reasoning_content=c.thought, tool_calls=[call])]
    turns += [{"role": "tool", "tool_call_id": "k1", "content": c.result_text}]
    request = {"messages": turns, "tools": [{"type": "function", "function": c.function}]}
    return (
        request,
        "messages",
        (reply := bot(c.reply)),
        {"choices": [{"message": reply, "finish_reason": "stop"}]},
    )


def responses(c):
    items = [
        {"type": "message", **user(c.blocks("input_text"))},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": c.thought}]},
        {"type": "function_call", "call_id": "k1", "name": "stock", "arguments": json.dumps(c.arguments)},
        {"type": "function_call_output", "call_id": "k1", "output": c.result_text},
    ]
    request = {"instructions": c.system, "input": items, "tools": [{"type": "function", **c.function}]}
    reply = {"type": "message", **bot([{"type": "output_text", "text": c.reply, "annotations": []}])}
    return request, None, reply, {"object": "response", "status": "completed", "output": [reply]}


def anthropic(c):
    use = {"type": "tool_use", "id": "k1", "name": "stock", "input": c.arguments}
    result = {
        "type": "tool_result",
        "tool_use_id": "k1",
        "content": [{"type": "text", "text": c.result_text}],
    }
    thought = {"type": "thinking", "thinking": c.thought, "signature": "QQ"}
    request = {
        "system": [{"type": "text", "text": c.system, "cache_control": {"type": "ephemeral"}}],
        "messages": [user(c.blocks()), bot([thought, use]), user([result])],
        "tools": [c.about | {"input_schema": c.schema}],
    }
    reply = bot([{"type": "text", "text": c.reply}])
    return request, "messages", reply, reply | {"type": "message", "stop_reason": "end_turn"}


def bedrock(c):
    use = {"toolUse": {"toolUseId": "k1", "name": "stock", "input": c.arguments}}
    result = {"toolResult": {"toolUseId": "k1", "content": [{"json": c.result}]}}
    thought = {"reasoningContent": {"reasoningText": {"text": c.thought}}}
    request = {
        "system": [{"text": c.system}, {"cachePoint": {"type": "default"}}],
        "messages": [user(c.blocks(None)), bot([thought, use]), user([result])],
        "toolConfig": {"tools": [{"toolSpec": c.about | {"inputSchema": {"json": c.schema}}}]},
    }
    reply = bot([{"text": c.reply}])
    return request, "messages", reply, {"output": {"message": reply}, "stopReason": "end_turn"}


def gemini(c):
    call = {"functionCall": {"id": "k1", "name": "stock", "args": c.arguments}, "thoughtSignature": "QQ"}
    schema = {"type": "OBJECT", "properties": {"item": {"type": "STRING"}}}
    request = {
        "systemInstruction": {"parts": [{"text": c.system}]},
        "contents": [
            {"role": "user", "parts": c.blocks(None)},
            {"role": "model", "parts": [{"text": c.thought, "thought": True}, call]},
            {"parts": [{"function_response": {"id": "k1", "name": "stock", "response": c.result}}]},
        ],
        "tools": [{"functionDeclarations": [c.about | {"parameters": schema}]}],
    }
    reply = {"role": "model", "parts": [{"text": c.reply}]}
    return request, "contents", reply, {"candidates": [{"content": reply, "finishReason": "STOP"}]}


def azure(c):
    call = {"type": "tool_call", "tool_call_id": "k1", "name": "stock", "arguments": c.arguments}
    result = [{"type": "tool_result", "tool_result": c.result}]
    query = [system(c.system), user(c.blocks(), createdAt="2026-01-01"), bot([call], reasoning=c.thought)]
    query += [{"role": "tool", "tool_call_id": "k1", "run_id": "r", "content": result}]
    return {"query": query, "tool_definitions": [c.function]}, None, None, [bot(c.reply)]


def rows_of(write, chat):
    """The logs of one exchange, and then any row for fine-tuning."""
    request, key, reply, response = write(chat)
    rows = [request | {"response": response}]
    if write is not azure:
        rows += [
            {"request": request | {"temperature": 0}, "response": {"status_code": 200, "body": response}}
        ]
    return rows + ([request | {key: [*request[key], reply]}] if key else [])


FORMATS = [chat_completions, responses, anthropic, bedrock, gemini, azure]


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize("seed", range(2))
def test_every_format_gives_the_same_chat(tmp_path, caplog, write, seed):
    c = Chat(seed)
    call = {"id": "k1", "type": "function", "function": {"name": "stock", "arguments": c.arguments}}
    turns = [
        system(c.system),
        user("\n".join(c.asked)),
        bot("", tool_calls=[call], reasoning_content=c.thought),
    ]
    turns += [{"role": "tool", "content": c.result_text, "tool_call_id": "k1"}, bot(c.reply)]
    for row in rows_of(write, c):
        *earlier, last = load_everywhere(tmp_path, [row]).samples
        assert (last.turns, last.tools) == (turns, [{"type": "function", "function": c.function}])
        assert [sample.turns for sample in earlier] == ([] if "response" in row else [turns[:3]])
    assert not caplog.text


def places(node, key=None):
    """Each list of turns or blocks, and each value that holds a chat or a text."""
    if isinstance(node, list) and key in (
        "messages",
        "contents",
        "input",
        "query",
        "output",
        "content",
        "parts",
    ):
        yield node, None
    for name, item in (
        node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ())
    ):
        if name in ("request", "response", "body", "system", "instructions", "content", "parts", "message"):
            yield node, name
        if name not in ("tools", "toolConfig", "tool_definitions"):
            yield from places(item, name)


@pytest.mark.parametrize("write", FORMATS)
def test_an_unknown_block_or_wrapper_is_never_read_in_silence(tmp_path, caplog, write):
    draw = random.Random(0)
    for clean in rows_of(write, Chat(0)):
        for number in range(len([*places(clean)])):
            owner, key = [*places(row := copy.deepcopy(clean))][number]
            if key is None:
                block = draw.choice([{"type": "novel", "data": "x"}, {"novel": {"text": "x"}}])
                owner.insert(draw.randrange(len(owner) + 1), block)
            elif owner.get("role") == "tool" or owner.get("type") == "tool_result" or "name" in owner:
                continue  # a tool may return any JSON
            else:
                owner[key] = {"novel": owner[key]}
            caplog.clear()
            try:
                loaded = load_rows(tmp_path, [row])
            except InputError:
                continue
            assert "novel" not in repr(loaded.samples) and "not used" in caplog.text + loaded.shapes[0], row


def test_a_refusal_names_the_line_the_key_and_a_flag_that_works(tmp_path):
    streamed = [{"choices": [{"index": 0, "delta": {"content": "Hi"}}]}]
    for row, key, value in (
        ({"messages": [user("q"), bot({"kind": "junk"})]}, "kind", {"kind": "junk"}),
        ({"messages": [user("q")], "response": streamed}, "response", streamed),
        ({"question": "q", "answer": json.dumps({"data": bot("a")})}, "answer", {"data": bot("a")}),
    ):
        with pytest.raises(InputError, match=rf"a.jsonl: line 1: .*{key}.*--no-unwrap"):
            load_rows(tmp_path, [row])
        assert answers(load_rows(tmp_path, [row], unwrap=False)) == [json.dumps(value)]


def test_json_that_no_prompt_asks_for_and_unused_keys_are_named(tmp_path, caplog):
    load_rows(tmp_path, [{"question": "Sort it, in JSON.", "answer": {"kind": "junk"}}])
    assert not caplog.text
    load_rows(tmp_path, [{"question": "Sort it.", "answer": {"kind": "junk"}}])
    load_rows(tmp_path, [{"messages": [user("q", id="1"), bot("a", toolCalls=[{"name": "f"}])]}])
    assert "learned whole, as JSON" in caplog.text and "not used: `toolcalls` (line 1)." in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"response": {"choices": [{"message": bot("At n"), "finish_reason": "length"}]}},
        {"response": {"error": {"message": "Overloaded"}}},
        {"response": {"candidates": [{"finishReason": "SAFETY"}]}},
        {"request": {"input": "And then?", "previous_response_id": "r1"}},
        {"reward": 0},
    ],
)
def test_an_exchange_that_is_not_whole_or_not_good_is_skipped(tmp_path, change):
    row = {
        "request": {"messages": [user("q")]},
        "response": {"choices": [{"message": bot("a")}]},
        "reward": 1,
    }
    loaded = load_rows(tmp_path, [row, row | change])
    assert (answers(loaded), loaded.rows, [o.place for o in loaded.omissions]) == (["a"], 2, ["line 2"])


def test_a_column_that_may_hold_a_part_of_the_question_or_the_reply_is_asked_about(tmp_path):
    rows = [{"story": "Ada ran home.", "question": "Who ran?", "answer": "Ada"}]
    with pytest.raises(InputError, match=r"--column context=story .* --column context= "):
        load_rows(tmp_path, rows)
    read = (load_rows(tmp_path, rows, columns={"context": name}).samples[0] for name in ("story", None))
    assert [sample.question for sample in read] == ["Ada ran home.\n\nWho ran?", "Who ran?"]
    rows = [{"messages": [user("q")], "ideal": "a"}]
    with pytest.raises(InputError, match=r"'ideal'.*--column answer=NAME"):
        load_rows(tmp_path, rows)
    assert answers(load_rows(tmp_path, rows, columns={"answer": "ideal"})) == ["a"]


def test_a_turns_keys_may_be_in_any_case(tmp_path):
    chat = [{"ROLE": "user", "CONTENT": "q"}, {"Role": "assistant", "Content": "a"}]
    assert answers(load_rows(tmp_path, [{"messages": chat}])) == ["a"]
