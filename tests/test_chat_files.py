"""Whole chats in data files: every turn, tool calls in any format, and thinking."""

import json
from dataclasses import asdict

import pytest
from data_files import CASES, answers, bot, load, load_everywhere, load_rows, sharegpt, system, user

from router_core import InputError, Sample

BOOK, ORDER = {"name": "book", "arguments": {"who": "O'Neil"}}, {"name": "order", "arguments": {"count": 2}}
TOOLS = [{"name": "book", "description": "Book a court."}, {"name": "order", "description": "Order balls."}]
ASK, DONE = user("Book and order."), bot("Done.")
RESULTS = [{"role": "tool", "content": '{"ok": 1}'}, {"role": "tool", "content": '{"ok": 2}'}]


def calling(*calls, content=""):
    return bot(content, tool_calls=[{"type": "function", "function": call} for call in calls])


def tagged(tag, *values, write=json.dumps):
    return "\n".join(f"<{tag}>\n{write(value)}\n</{tag}>" for value in values)


def as_openai(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def test_the_call_and_the_reply_to_its_result_are_learned():
    path = CASES / "chat_ends_in_thanks.jsonl"
    call, booked, thanked = (loaded := load(path)).samples
    assert (call.format, json.loads(call.answer)) == (
        "call",
        {"name": "book_court", "arguments": {"hour": 9}},
    )
    assert (booked.question, booked.answer, booked.history) == (call.question, "Booked for nine.", [])
    assert booked.tool_turns == [call.message, {"role": "tool", "content": '{"ok": true}'}]
    assert (thanked.history, thanked.answer) == (booked.turns, "Any time.")
    assert (loaded.rows, loaded.shapes) == (1, ["chat in `conversations` (ShareGPT)"])
    assert answers(load(path, turns="user")) == [call.answer, "Any time."]
    assert answers(load(path, turns="last")) == ["Any time."]
    assert [sample.format for sample in load(path, format="call").samples] == ["call", "qa", "qa"]


def test_chats_with_the_same_greeting_have_different_groups(tmp_path):
    rows = [{"messages": [user("Hi"), bot("Hello"), user(text), DONE]} for text in "ab"]
    first, second, third, fourth = (sample.group for sample in load_rows(tmp_path, rows).samples)
    assert first == second != third == fourth


def test_hermes_tags_give_every_call():
    one, two = load(CASES / "hermes_tags.jsonl").samples
    assert (one.format, one.history) == ("call", [system("Call tools inside tool_call tags.")])
    assert [call["name"] for call in json.loads(two.answer)] == ["book_court", "order_balls"]
    assert two.message == calling(*json.loads(two.answer))


def test_a_glaive_text_gives_its_call_and_its_tool():
    (sample,) = load(CASES / "glaive_raw.jsonl").samples
    assert sample.turns == [
        user("Book a court at 9."),
        calling({"name": "book_court", "arguments": {"hour": 9}}),
    ]
    assert (sample.format, [tool["name"] for tool in sample.tools]) == ("call", ["book_court"])


def hermes_prompt(listed):
    return (
        "You are a function calling AI model. You are provided with function signatures within "
        "<tools> </tools> XML tags. You may call one or more functions to assist with the user query. "
        "Don't make assumptions "
        f"about what values to plug into functions.\n<tools>\n{listed}\n</tools>\nFor each function call "
        "return a json object with function name and arguments within <tool_call> </tool_call> tags with the "
        "following schema:\n<tool_call>\n{'arguments': <args-dict>, 'name': <function-name>}\n</tool_call>\n"
    )


def hermes_chat(prompt, write=json.dumps, results_from="tool"):
    calls, results = (
        tagged("tool_call", BOOK, ORDER, write=write),
        tagged("tool_response", {"ok": 1}, {"ok": 2}),
    )
    return sharegpt(
        ("system", prompt),
        ("human", ASK["content"]),
        ("gpt", calls),
        (results_from, results),
        ("gpt", "Done."),
    )


GLAIVE = {
    "system": "SYSTEM: You are a helpful assistant with access to the following functions. "
    "Use them if required -\n" + "\n\n".join(json.dumps(tool, indent=4) for tool in TOOLS),
    "chat": "USER: Book and order.\n\n\nASSISTANT: "
    """<functioncall> {"name": "book", "arguments": '{"who": "O'Neil"}'} """
    """<functioncall> {"name": "order", "arguments": '{"count": 2}'} <|endoftext|>\n\n\n"""
    'FUNCTION RESPONSE: {"ok": 1}\n\n\nFUNCTION RESPONSE: {"ok": 2}\n\n\n'
    "ASSISTANT: Done. <|endoftext|>\n\n\n",
}


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [ASK, calling(as_openai(BOOK), as_openai(ORDER), content=None), *RESULTS, DONE],
            "tools": TOOLS,
        },
        {
            "messages": [ASK, calling(BOOK), calling(ORDER), *RESULTS, DONE],
            "tools": [*map(json.dumps, TOOLS)],
        },
        {
            "messages": [
                ASK,
                *(bot(None, function_call=as_openai(call)) for call in (BOOK, ORDER)),
                *({"role": "function", "content": result["content"]} for result in RESULTS),
                DONE,
            ],
            "functions": TOOLS,
        },
        {
            "conversations": sharegpt(
                ("human", ASK["content"]),
                ("function_call", json.dumps([BOOK, ORDER])),
                *(("observation", result["content"]) for result in RESULTS),
                ("gpt", "Done."),
            ),
            "tools": json.dumps(TOOLS),
        },
        {
            "messages": [
                ASK,
                bot(
                    [{"type": "tool_use", "name": c["name"], "input": c["arguments"]} for c in (BOOK, ORDER)]
                ),
                user([{"type": "tool_result", "content": result["content"]} for result in RESULTS]),
                DONE,
            ],
            "tools": TOOLS,
        },
        {"prompt": [ASK], "completion": [calling(BOOK, ORDER), *RESULTS, DONE], "tools": TOOLS},
        {"conversations": hermes_chat(hermes_prompt(json.dumps(TOOLS))), "tools": json.dumps(TOOLS)},
        {"conversations": hermes_chat(hermes_prompt(TOOLS), write=repr)},
        {
            "conversations": hermes_chat(
                hermes_prompt("\n".join(map(json.dumps, TOOLS))), results_from="human"
            )
        },
        GLAIVE,
    ],
)
def test_every_format_of_tool_use_gives_the_same_samples(tmp_path, row):
    loaded = load_everywhere(tmp_path, [row])
    call, done = loaded.samples
    assert (call.format, json.loads(call.answer), call.turns) == ("call", [BOOK, ORDER], done.turns[:2])
    assert done.turns == [ASK, calling(BOOK, ORDER), *RESULTS, DONE]
    assert (done.format, done.message, done.tools, loaded.omissions) == ("qa", {}, TOOLS, [])


def test_a_system_prompt_keeps_its_own_instructions(tmp_path):
    rows = [
        {"conversations": hermes_chat(f"Be brief. {hermes_prompt(TOOLS)}Never book on Sundays.")},
        GLAIVE | {"system": GLAIVE["system"] + "\nNever book on Sundays."},
    ]
    assert [sample.history for sample in load_rows(tmp_path, rows).samples[::2]] == [
        [system("Be brief.\n\nNever book on Sundays.")],
        [system("Never book on Sundays.")],
    ]


def test_a_json_answer_is_a_tool_call_only_in_a_row_with_tools(tmp_path):
    row = {"query": "q", "answers": json.dumps([BOOK, ORDER])}
    (bare,) = load_everywhere(tmp_path, [row]).samples
    (sample,) = load_everywhere(tmp_path, [row | {"tools": json.dumps(TOOLS)}]).samples
    assert (bare.answer, bare.format, bare.message) == (row["answers"], "call", {})
    assert (sample.answer, sample.format, sample.message) == (row["answers"], "call", calling(BOOK, ORDER))


@pytest.mark.parametrize(
    "turns",
    [
        [bot("One moment."), calling(BOOK)],
        [calling(BOOK, content="One moment.")],
        [bot(f"One moment.\n{tagged('tool_call', BOOK)}")],
    ],
)
def test_prose_beside_a_call_is_part_of_the_same_message(tmp_path, turns):
    (sample,) = load_rows(tmp_path, [{"messages": [ASK, *turns]}]).samples
    assert (json.loads(sample.answer), sample.message) == (BOOK, calling(BOOK, content="One moment."))


@pytest.mark.parametrize(
    "text",
    [
        "Wrap each call in <tool_call> and </tool_call>.",
        f"Like this:\n```\n{tagged('tool_call', BOOK)}\n```",
        "The block ends with </think> and the answer follows.",
        "Human: a word for a person.",
        "Stop at </think>",
        "Strip the tag (</think>) first.",
        "</think> closes the block.",
        "用</think>结束思考。",
        "It ends with:\n</think>\nThen comes the answer.",
        "Split it.\n```python\ntext.split('''\n</think>\n''')\n```\nDone.",
        "Like this.\n\n    a thought\n    </think>\n    an answer",
        "<thinking> is a tag that some prompts ask for.",
        "<thinking> and </thinking> wrap the notes.",
        "<think>...</think> tags hold the thinking.",
        "[THINK] opens the block, and [/THINK] closes it.",
        f"Write <tool_call>{json.dumps(BOOK)}</tool_call> to book.",
        f"<tool_call>{json.dumps(BOOK)}</tool_call> is the syntax.",
        "The form is <tool_call>{...}</tool_call>.",
        f"Like this.\n~~~\n{tagged('tool_call', BOOK)}\n~~~",
        f"Use <tool_call> tags.\n```\n{tagged('tool_call', BOOK)}\n```",
        '{"answer": "B"}',
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_reply_about_tags_stays_text(tmp_path, text, tools):
    loaded = load_rows(tmp_path, [{"messages": [ASK, bot(text)], "tools": tools}])
    assert loaded.samples == [Sample(ASK["content"], text, tools=tools)]


@pytest.mark.parametrize("lead", ["Like this:\n", "One example is "])
def test_a_block_that_a_sentence_leads_to_is_a_call_only_among_tools(tmp_path, lead):
    chat = [ASK, bot(lead + tagged("tool_call", BOOK))]
    rows = [{"messages": chat}, {"messages": chat, "tools": TOOLS}, {"messages": [*chat, RESULTS[0]]}]
    assert answers(load_rows(tmp_path, rows)) == [chat[1]["content"], json.dumps(BOOK), json.dumps(BOOK)]


def test_thinking_and_its_answer_may_both_mention_the_tag(tmp_path):
    thought, answer = "They ask what `</think>` is, or </think> in short.", "The </think> tag ends it."
    rows = [{"messages": [ASK, bot(f"{start}{thought}\n</think>\n\n{answer}")]} for start in ("<think>", "")]
    assert [s.message for s in load_rows(tmp_path, rows).samples] == [
        bot(answer, reasoning_content=thought)
    ] * 2


@pytest.mark.parametrize(
    "reply",
    [bot('<tool_call>{"name": "book", </tool_call>'), calling({"name": "book", "arguments": "{oops"})],
)
def test_a_broken_call_is_a_malformed_row(tmp_path, reply):
    with pytest.raises(InputError, match=r"line 1: .*JSON"):
        load_rows(tmp_path, [{"messages": [ASK, reply]}])


SUM, THOUGHT = user("What is 12 times 12?"), "Ten twelves are 120, and two more are 24."
REASONED = Sample(SUM["content"], "144", message=bot("144", reasoning_content=THOUGHT))


def test_think_tags_and_reasoning_fields_are_kept_apart_from_the_answer():
    assert load(CASES / "think_tags.jsonl").samples == [REASONED]
    first, second = load(CASES / "reasoning_field.jsonl").samples
    assert (first, second.message) == (
        REASONED,
        bot("121", reasoning_content="Ten elevens are 110, and one more."),
    )


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": SUM["content"], "completion": f"<think>{THOUGHT}</think>144"},
        {"conversations": sharegpt(("human", SUM["content"]), ("gpt", f"{THOUGHT}\n</think>\n\n144"))},
        {"messages": [SUM | {"thinking": None}, bot("144", thinking=THOUGHT)]},
        {"messages": [SUM, bot(f"<think>{THOUGHT}</think>144", reasoning=THOUGHT)]},
        {
            "messages": [
                SUM,
                bot([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": "144"}]),
            ]
        },
        {"messages": [SUM, bot(THOUGHT, channel="analysis"), bot("144", channel="final")]},
        {"prompt": [SUM], "completion": [bot(THOUGHT, channel="analysis"), bot("144")]},
        {
            "prompt": SUM["content"],
            "completion": f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
            "<|start|>assistant<|channel|>final<|message|>144<|return|>",
        },
        {"question": SUM["content"], "reasoning": THOUGHT, "answer": "144"},
        {"Question": SUM["content"], "Complex_CoT": THOUGHT, "Response": "144"},
    ],
)
def test_every_format_of_thinking_gives_the_same_sample(tmp_path, row):
    assert load_everywhere(tmp_path, [row]).samples == [REASONED]


def test_thinking_stays_in_the_history_and_needs_an_answer(tmp_path):
    chat = [
        SUM,
        bot(f"<think>{THOUGHT}</think>144"),
        ASK,
        bot("<think>\n\n</think>\n\nDone."),
        SUM,
        bot("<think>Ten"),
    ]
    loaded = load_rows(tmp_path, [{"messages": chat}])
    assert (loaded.samples[1].turns, loaded.samples[1].message) == ([*REASONED.turns, ASK, DONE], {})
    assert [(o.place, "no answer" in o.reason) for o in loaded.omissions] == [("line 1 reply 3", True)]


def test_a_reasoning_column_can_be_named_or_ignored(tmp_path):
    rows = [{"question": SUM["content"], "answer": "144", "why": THOUGHT, "reasoning": "arithmetic"}]
    assert load_rows(tmp_path, rows).shapes == ["columns not used: why, reasoning"]
    assert load_rows(tmp_path, rows, columns={"reasoning": "why"}).samples == [REASONED]


@pytest.mark.parametrize(
    "kinds",
    [
        ["multi-hop", "temporal", "common sense"],
        ["Numerical reasoning | Tabular reasoning | Multiple constraints", "Temporal reasoning"],
        ["多跳推理", "时间推理"],
        ["Needs two hops.", "Needs a date."] * 4,
    ],
)
def test_a_reasoning_column_of_categories_is_not_thinking(tmp_path, caplog, kinds):
    rows = [{"question": "q", "answer": "a", "reasoning": kind} for kind in kinds]
    assert load_rows(tmp_path, rows).samples == [Sample("q", "a")] * len(kinds)
    assert "--column reasoning=reasoning" in caplog.text
    named = load_rows(tmp_path, rows, columns={"reasoning": "reasoning"})
    assert [sample.message["reasoning_content"] for sample in named.samples] == kinds


def test_short_thinking_is_kept_and_a_missing_one_is_not_learned(tmp_path):
    texts = ["12*12=144", "Square it.", "十二乘十二，得一百四十四", "N/A"]
    loaded = load_rows(tmp_path, [{"question": "q", "answer": "144", "reasoning": text} for text in texts])
    assert [s.message.get("reasoning_content") for s in loaded.samples] == [*texts[:-1], None]


def test_harmony_channels_give_thinking_calls_and_answers(tmp_path):
    chat = [
        ASK,
        bot("A court first.", channel="analysis"),
        bot("One moment.", channel="commentary"),
        bot(json.dumps(BOOK["arguments"]), channel="commentary", recipient="functions.book"),
        {"role": "functions.book", "content": "ok", "channel": "commentary", "recipient": "assistant"},
        bot("Done.", channel="final"),
        SUM,
        bot(THOUGHT, channel="analysis"),
    ]
    loaded = load_everywhere(tmp_path, [{"messages": chat}])
    call = calling(BOOK, content="One moment.") | {"reasoning_content": "A court first."}
    assert answers(loaded) == [json.dumps(BOOK), "Done."]
    assert loaded.samples[1].turns == [ASK, call, {"role": "tool", "content": "ok", "name": "book"}, DONE]
    assert ["no answer" in omission.reason for omission in loaded.omissions] == [True]


@pytest.mark.parametrize("other", ["200 OK", ["a", "b"]])
def test_a_response_column_beside_whole_chats_is_not_their_reply(tmp_path, caplog, other):
    chats = [[ASK, DONE], [SUM, bot("144")], [ASK, DONE, user("Thanks!")]]
    rows = [{"messages": chat, "response": other} for chat in chats]
    assert answers(load_rows(tmp_path, rows[:2])) == ["Done.", "144"] and not caplog.text
    assert answers(load_everywhere(tmp_path, rows)) == ["Done.", "144", "Done."]
    assert "--column answer=response" in caplog.text


def test_a_response_column_completes_the_chats_that_lack_a_reply(tmp_path, caplog):
    rows = [{"messages": [SUM], "response": "144"}]
    rows += [{"messages": [ASK, DONE], "response": response} for response in (None, "Done.")]
    assert answers(load_everywhere(tmp_path, rows)) == ["144", "Done.", "Done."] and not caplog.text
    rows = [rows[0], rows[0], {"messages": [ASK, DONE], "response": "Booked."}]
    assert answers(load_rows(tmp_path, rows)) == ["144", "144", "Done."]
    assert "not after the 1 that" in caplog.text


def test_two_user_turns_stay_two_turns(tmp_path):
    expected = [Sample("What does it cost?", "Five euros.", history=[user("Here is my order: two teas.")])]
    assert load(CASES / "two_user_turns.jsonl").samples == expected
    asked = ["Here is my order: two teas.", "What does it cost?"]
    rows = [
        {"conversations": sharegpt(*(("human", text) for text in asked), ("gpt", "Five euros."))},
        {"prompt": [*map(user, asked)], "completion": [bot("Five euros.")]},
    ]
    assert load_rows(tmp_path, rows).samples == expected * 2


@pytest.mark.parametrize(
    "row",
    [
        json.loads((CASES / "typed_value_parts.jsonl").read_text()),
        {
            "messages": [
                user([{"type": "input_text", "text": "Capital of Peru?"}]),
                bot([{"type": "output_text", "text": "Lima."}]),
            ]
        },
        {
            "messages": [
                user([{"type": "text", "text": "Capital of Peru?", "image": None}]),
                bot({"text": "Lima."}),
            ]
        },
        {"messages": json.dumps(json.dumps([user("Capital of Peru?"), bot("Lima.")]))},
        {"text": "<|im_start|>user\nCapital of Peru?<|im_end|>\n<|im_start|>assistant\nLima.<|im_end|>\n"},
    ],
)
def test_content_in_parts_or_in_one_text_is_read(tmp_path, row):
    assert load_everywhere(tmp_path, [row]).samples == [Sample("Capital of Peru?", "Lima.")]


def test_printed_samples_read_back_equal(tmp_path):
    samples = [
        s for name in ("chat_ends_in_thanks", "think_tags") for s in load(CASES / f"{name}.jsonl").samples
    ]
    rows = [{field: value for field, value in asdict(sample).items() if value} for sample in samples]
    assert load_everywhere(tmp_path, rows).samples == samples


def test_real_chats_give_every_assistant_turn(real_data):
    path = real_data / "benchmarks/agent.jsonl"
    chats = [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]
    replies = [
        (index, turn) for chat in chats for index, turn in enumerate(chat) if turn["role"] == "assistant"
    ]
    loaded = load(path)
    assert (loaded.rows, len({s.group for s in loaded.samples}), loaded.omissions) == (
        len(chats),
        len(chats),
        [],
    )
    for sample, (index, turn) in zip(loaded.samples, replies, strict=True):
        calls = [(c["id"], json.loads(c["function"]["arguments"])) for c in turn.get("tool_calls", ())]
        assert [(c["id"], c["function"]["arguments"]) for c in sample.message.get("tool_calls", ())] == calls
        assert (len(sample.turns), sample.turns[-1]["content"]) == (index + 1, turn["content"] or "")

    path = real_data / "benchmarks/dialogues.jsonl"
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    assert [(s.history, s.answer, s.group) for s in load(path).samples] == [
        (r["history"], r["answer"], r["group"]) for r in rows
    ]
