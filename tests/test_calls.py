"""Function calls as chat templates write them, and their scores."""

import pytest

from benchmarks import long_replies
from router_core import Sample
from router_core.data.calls import Call, read_calls
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.scoring import score_answer

TIMER, NOTE = '{"hours": 2, "loud": true}', '{"text": "5"}'
FIRST, SECOND = f'{{"name": "timer", "arguments": {TIMER}}}', f'{{"name": "note", "arguments": {NOTE}}}'
BOTH = Sample("q", f"[{FIRST}, {SECOND}]", "call")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
    for name, properties in (
        ("timer", {"hours": {"type": "integer"}, "loud": {"type": "boolean"}}),
        ("note", {"text": {"type": "string"}}),
    )
]


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


FORMATS = {
    "json": BOTH.answer,
    "fenced": f"Sure:\n```json\n{FIRST}\n```\nand\n```json\n{SECOND}\n```",
    "hermes": f"On it.\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "llama": f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
    "llama tags": f"<function=timer>{TIMER}</function><function=note>{NOTE}</function>",
    "mistral list": f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1b2c3d4e"}}, {SECOND[:-1]}, "id": "f1b2c3d4e"}}]',
    "mistral": f"[TOOL_CALLS]timer[ARGS]{TIMER}[TOOL_CALLS]note[ARGS]{NOTE}",
    "mistral ids": f"[TOOL_CALLS]timer[CALL_ID]a1b2c3d4e[ARGS]{TIMER}"
    f"[TOOL_CALLS]note[CALL_ID]f1b2c3d4e[ARGS]{NOTE}",
    "mistral bare": f"timer{TIMER}note{NOTE}",
    "mistral bare ids": f"On it.timera1b2c3d4e{TIMER}notef1b2c3d4e{NOTE}",
    "deepseek": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>timer\n```json\n{TIMER}\n```<|tool_call_end|>"
        f"\n<|tool_call_begin|>function<|tool_sep|>note\n```json\n{NOTE}\n```<|tool_call_end|><|tool_calls_end|>"
    ),
    "deepseek bare": f"functiontimer\n```json\n{TIMER}\n```\nfunctionnote\n```json\n{NOTE}\n```",
    "deepseek 3.1": deepseek(
        f"<|tool_call_begin|>timer<|tool_sep|>{TIMER}<|tool_call_end|><|tool_call_begin|>note<|tool_sep|>{NOTE}"
    ),
    "qwen coder": "<tool_call>\n<function=timer>\n<parameter=hours>\n2\n</parameter>\n<parameter=loud>"
    "\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=note>\n<parameter=text>\n5\n"
    "</parameter>\n</function>\n</tool_call>",
    "pythonic": "[timer(hours=2, loud=True), note(text='5')]",
    "pythonic unquoted": "[timer(hours=2, loud=true), note(text=5)]",
    "pythonic all quoted": '[timer(hours="2", loud="True"), note(text="5")]',
    "openai": '{"tool_calls": [{"id": "1", "function": {"name": "timer", "arguments": '
    r'"{\"hours\": 2, \"loud\": true}"}}, {"function": {"name": "note", "arguments": "{\"text\": \"5\"}"}}]}',
}


def scores(sample, answer):
    return tuple(score_answer(sample, answer, find_scorer(name))[1] for name in ("call", "endpoint"))


@pytest.mark.parametrize("text", FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_same_calls(text):
    assert read_calls(text, TOOLS) == [Call("timer", {"hours": 2, "loud": True}), Call("note", {"text": "5"})]
    assert scores(BOTH, text) == (1, 1)  # the row has no tools
    assert scores(BOTH, text.replace("hours", "seconds")) == (0, 1)
    assert scores(BOTH, text.replace("note", "my_note")) == (0, 0)
    assert scores(Sample("q", FIRST, "call"), text) == (0, 0)


@pytest.mark.parametrize("text", FORMATS.values(), ids=FORMATS)
def test_a_reply_that_is_cut_off_is_never_right(text):
    assert {scores(BOTH, text[:end])[0] for end in range(text.rindex("5") + 1)} == {0}


@pytest.mark.parametrize(
    ("answer", "call", "endpoint"),
    [
        (f"[{SECOND}, {FIRST}]", 1, 1),
        (f"<tool_call>{SECOND}</tool_call><tool_call>{FIRST}</tool_call>", 1, 1),
        ('[note(text="5"), timer(loud=True, hours=2.0)]', 1, 1),
        (f'<think>{{"name": "stop"}}</think>{BOTH.answer}', 1, 1),
        (f'{BOTH.answer} for {{"name": "Ada", "age": 36}}', 1, 1),
        (f'{BOTH.answer}\nAnd also <tool_call>{{"name": "stop", "arguments": {{}}}}</tool_call>', 0, 0),
        (f"{BOTH.answer}stop{{}}".replace("]", ""), 0, 0),
        (f"{FIRST}; {SECOND}; {SECOND}", 0, 0),
        (f"{FIRST}; {FIRST}", 0, 0),
        (FIRST, 0, 0),
        (f"<tool_call>{FIRST[:-1]}</tool_call><tool_call>{SECOND}</tool_call>", 0, 1),
        (BOTH.answer.replace("true", "1"), 0, 1),
        (BOTH.answer.replace("2", '"2"'), 0, 1),
        (BOTH.answer.replace("2", '2, "minutes": 0'), 0, 1),
        (BOTH.answer.replace(', "loud": true', ""), 0, 1),
    ],
)
def test_order_does_not_count_but_every_call_and_argument_does(answer, call, endpoint):
    assert scores(BOTH, answer) == (call, endpoint)


def test_two_seconds_are_not_two_hours():
    sample = Sample("q", '{"name": "timer", "arguments": {"hours": 2}}', "call")
    assert scores(sample, '{"name": "timer", "arguments": {"seconds": 2}}') == (0, 1)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"name": "f", "arguments": {"a": "} </tool_call> [g(b=1)]"}}', {"a": "} </tool_call> [g(b=1)]"}),
        (
            "[f(a=O'Hare, Chicago, b=[1, {'c': None}], d='x, y=)',)]",
            {"a": "O'Hare, Chicago", "b": [1, {"c": None}], "d": "x, y=)"},
        ),
        ("<function=f>\n<parameter=a>\n  x\ny\n</parameter>\n</function>", {"a": "  x\ny"}),
        ('f{"name": "Ada"}', {"name": "Ada"}),
        ('{"name": "f", "slots": [1]}', {"slots": [1]}),
        *(
            (text, {})
            for text in ("[f()]", "f{}", "<function=f>\n</function>", '{"name": "f", "arguments": ""}')
        ),
    ],
)
def test_awkward_arguments(text, arguments):
    assert read_calls(text, [{"name": "f"}]) == [Call("f", arguments)]


@pytest.mark.parametrize(
    "text",
    ["[print(x) for x in y]", r"\frac{}{2} and {x}", 'Use these functions\n```json\n{"a": 1}\n```', "timer"],
)
def test_other_text_has_no_calls(text):
    assert read_calls(text, TOOLS) == []


@pytest.mark.parametrize("piece", long_replies.PIECES)
def test_long_malformed_replies_are_scored_as_wrong(piece):
    assert set(long_replies.scores(piece, 40_000)) == {0}
