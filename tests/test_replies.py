"""How the server turns what a model writes into thinking, text and calls."""

import json

import openai
import pytest
from pydantic import TypeAdapter
from scripted import FAILURE, Scripted
from templates import prompter_with
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from router_core.backbone.config import BackboneConfig
from router_core.backbone.tokenizing import Vocabulary
from router_core.inference.request import Delta
from router_core.serving.reply_text import TextStream

PARAMETERS = {
    "$defs": {"City": {"type": "string"}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer"}},
    "required": ["city"],
}
RAIN = {"type": "function", "function": {"name": "rain", "parameters": PARAMETERS}}
STRICT = {"type": "function", "function": RAIN["function"] | {"strict": True}}
SLEEP = {"type": "function", "function": {"name": "sleep"}}
CALL, OSLO = '{"name": "rain", "arguments": {"city": "Oslo"}}', [("rain", {"city": "Oslo"})]
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
JSON = {"type": "json_object"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def start(template="qwen2.5", **settings):
        folder = tmp_path_factory.mktemp("model")
        return Scripted(prompter_with(template, folder, **settings), folder)

    return start


@pytest.fixture(scope="module")
def plain(server):
    return server()


@pytest.mark.parametrize("prose", ["", "One moment."])
@pytest.mark.parametrize(
    "written",
    [
        CALL,
        TAGGED,
        f"[{CALL}]",
        f"```json\n{CALL}\n```",
        f"[TOOL_CALLS][{CALL}]",
        CALL.replace("arguments", "parameters"),
        '[rain(city="Oslo")]',
        'rain{"city": "Oslo"}',
        'functionrain\n```json\n{"city": "Oslo"}\n```',
        '<function=rain>{"city": "Oslo"}</function>',
        "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    ],
)
def test_a_call_in_any_format_becomes_a_tool_call(plain, written, prose):
    assert plain.chat(f"{prose}\n{written}", tools=[RAIN]) == ("", prose, OSLO, "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "It will rain today. ",
        'A record: {"name": "Ada", "age": 36}, and more.',
        'Top track: {"name": "rain", "artist": "Madonna"}. Enjoy!',
        json.dumps(RAIN["function"] | {"description": "Forecasts."}),
        "Use <tool_call> tags, or a < b.",
        '```json\n{"a": [1]}\n```\n',
        TAGGED.replace("rain", "snow"),
        "<think>is a tag</think> of some models.",
        "",
    ],
)
def test_other_text_stays_whole(plain, text):
    assert plain.chat(text, tools=[RAIN]) == ("", text, [], "stop")


@pytest.mark.parametrize(
    "call", [TAGGED, f"```json\n{CALL}\n```", '[rain(city="Oslo")]', 'rain{"city": "Oslo"}']
)
def test_no_text_around_a_call_is_lost(plain, call):
    before, after = 'The row is {"id": 7}. It may rain', f"Then {TAGGED.replace('rain', 'snow')}, too."
    assert plain.chat(f"{before} {call} {after}", tools=[RAIN]) == (
        "",
        f"{before} {after}",
        OSLO,
        "tool_calls",
    )


def test_a_call_that_is_written_again_follows_the_text_that_was_sent(plain):
    draft = "Let me look.\n" + TAGGED.replace('"Oslo"', "NaN")
    assert plain.chat(draft, CALL, tools=[RAIN]) == ("", "Let me look.", OSLO, "tool_calls")
    assert plain.prompt().endswith("assistant\nLet me look.\n<tool_call>\n")
    assert plain.whole.usage.completion_tokens > len(plain.prompter.encode_text(f"Let me look.{CALL}"))


@pytest.mark.parametrize(
    "city",
    [
        {"type": "string", "pattern": "^(?!x)"},
        {"type": ["string", "integer"], "maximum": 2**63 - 1},
        {"type": "string", "not": {"const": "Rome"}},
        {"$ref": "#/nowhere"},
    ],
)
def test_a_tool_that_is_not_strict_can_be_forced_whatever_its_schema(plain, city):
    for required in (["city"], ["town"]):
        schema = {"properties": {"city": city}, "required": required}
        tools = [SLEEP, {"type": "function", "function": {"name": "rain", "parameters": schema}}]
        call = CALL.replace("city", required[0])
        assert plain.chat("No.", call, tools=tools, tool_choice="required")[2] == [
            ("rain", {required[0]: "Oslo"})
        ]


def test_prose_streams_while_tools_are_offered(plain):
    plain.chat('{"id":1} def f():\n    return {"rain": [1, 2]}  # and so on, for a while', tools=[RAIN])
    assert max(len(chunk["choices"][0]["delta"].get("content", "")) for chunk in plain.chunks) <= 10


def test_a_call_stays_text_without_tools(plain):
    assert plain.chat(CALL) == plain.chat(CALL, tools=[RAIN], tool_choice="none") == ("", CALL, [], "stop")
    assert "rain" not in plain.prompt()


def test_a_cut_call_is_text_and_calls_before_it_are_kept(plain):
    tokens = len(plain.prompter.encode_text(TAGGED))
    _, text, calls, finish = plain.chat(TAGGED, tools=[RAIN], max_tokens=tokens - 14)
    assert (TAGGED.startswith(text), "rain" in text, calls, finish) == (True, True, [], "length")
    assert plain.chat(2 * TAGGED, tools=[RAIN], max_tokens=tokens + 20) == ("", "", OSLO, "length")


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("I would rather talk.", {"tools": [SLEEP, RAIN], "tool_choice": "required"}),
        ("", {"tools": [RAIN], "tool_choice": "required"}),
        (CALL.replace("city", "town"), {"tools": [RAIN], "tool_choice": "required"}),
        (CALL.replace('"Oslo"', "7"), {"tools": [STRICT]}),
        (CALL.replace('"Oslo"', "Oslo"), {"tools": [RAIN]}),
        (
            '{"name": "sleep", "arguments": {}}',
            {
                "tools": [SLEEP, RAIN],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [RAIN]},
                },
            },
        ),
    ],
)
def test_a_draft_that_breaks_a_rule_is_written_again_under_a_grammar(plain, draft, options):
    assert plain.chat(draft, CALL, **options) == ("", "", OSLO, "tool_calls")
    assert plain.prompt().endswith("assistant\n<tool_call>\n")
    grammar, call = plain.requests[1].grammar, json.loads(CALL)
    assert not grammar.accepts(call | {"arguments": {"city": 7}}) and not grammar.accepts(
        call | {"name": "x"}
    )


def test_a_valid_draft_is_kept_in_any_order_of_arguments(plain):
    arguments = {"days": 2, "at": [{"lon": 3, "lat": 4}], "city": "Tromsø"}
    place = {"properties": {"lat": {}, "lon": {}}, "required": ["lat", "lon"]}
    schema = PARAMETERS | {"properties": PARAMETERS["properties"] | {"at": {"items": place}}}
    tools = [{"type": "function", "function": STRICT["function"] | {"parameters": schema}}]
    written = json.dumps({"name": "rain", "arguments": arguments})
    assert plain.chat(written, tools=tools)[2] == [("rain", arguments)]


@pytest.mark.parametrize(
    ("template", "settings", "ending", "key"),
    [
        ("llama", {}, "assistant\n\n", "parameters"),
        ("mistral", {}, "[/INST][CALLS]", "arguments"),
        ("qwen2.5", {"chat_format": "plain"}, "assistant\n", "arguments"),
    ],
)
def test_a_named_call_is_forced_in_the_format_of_training(server, template, settings, ending, key):
    own = server(template, **settings)
    named = {"type": "function", "function": {"name": "rain"}}
    assert own.chat(CALL.replace("arguments", key), tools=[SLEEP, RAIN], tool_choice=named)[2] == OSLO
    assert own.prompt().endswith(ending)


def test_a_limit_inside_a_forced_calls_opening_ends_by_length(plain):
    named = {"type": "function", "function": {"name": "rain"}}
    assert plain.chat(tools=[RAIN], tool_choice=named, max_tokens=1) == ("", "", [], "length")


def test_with_tools_and_a_schema_the_reply_is_a_call_or_follows_the_schema(plain):
    options = {"tools": [RAIN], "response_format": JSON}
    assert plain.chat(TAGGED, **options) == ("", "", OSLO, "tool_calls")
    assert plain.chat("Well...", '{"a": 1}', **options) == ("", '{"a": 1}', [], "stop")
    assert plain.chat('{"name": "Ada"}', '{"a": 1}', **options) == ("", '{"a": 1}', [], "stop")


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>\n"), ("r1", "")])
def test_thinking_has_its_own_field_and_comes_before_any_grammar(server, template, opening):
    own, idea = server(template, thinking=True), "Is 1 < 2? <|end|> Yes."
    thought = f"{opening}{idea}\n</think>\n\n"
    assert own.chat(f"{thought}It is.") == (idea, "It is.", [], "stop")
    usage = own.whole.usage
    assert 0 < usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens < 10
    assert own.chat(thought + TAGGED, tools=[RAIN]) == (idea, "", OSLO, "tool_calls")

    for draft in (f"{thought}It is.", opening + idea):  # the second stops without closing its thought
        assert own.chat(draft, '{"a": 1}', response_format=JSON) == (idea, '{"a": 1}', [], "stop")
        assert own.prompt(1) == own.prompt(0) + thought
        first, second = (request.prompt.ids.count(own.prompter.end_of_turn) for request in own.requests)
        assert first == second
    cut, *rest = own.chat(
        thought, response_format=JSON, max_tokens=len(own.prompter.encode_text(opening)) + 3
    )
    assert cut and idea.startswith(cut) and rest == ["", [], "length"]


def test_a_reply_that_does_not_think_is_only_text(server):
    own = server("qwen3", thinking=True)
    assert own.chat("<b>No</b> thought.") == ("", "<b>No</b> thought.", [], "stop")
    assert own.chat("Well", "{}", response_format=JSON) == ("", "{}", [], "stop")
    assert own.prompt(0) == own.prompt(1)


def test_a_response_streams_its_items_in_order_and_takes_them_back(server):
    own = server("qwen3", thinking=True)
    own.say(f"<think>\nHm.\n</think>\n\nWait. {TAGGED}")
    events = own.events(
        "responses", tools=[{"type": "function", **RAIN["function"]}], instructions="Be kind."
    )
    adapter = TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert all(adapter.validate_python(event) for event in events)
    output = events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for kind, text in (("reasoning_text", "Hm."), ("output_text", "Wait.")):
        assert "".join(e["delta"] for e in events if e["type"] == f"response.{kind}.delta") == text
    assert "Be kind." in own.prompt()

    own.say("Yes, it will.")
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "wet"}
    reply = own.post(
        "responses", input=[{"role": "user", "content": "Hi"}, *output, result], max_output_tokens=2
    )
    assert f"assistant\nWait.{TAGGED}<|end|>" in own.prompt() and "wet" in own.prompt()
    assert reply.json()["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_failure_is_a_502_or_the_last_event(plain):
    plain.say(*[f"So{FAILURE}"] * 3)
    assert plain.post().status_code == 502
    assert plain.events()[-1]["error"]["code"] == "engine_error"
    assert plain.events("responses")[-1]["response"]["status"] == "failed"


def test_a_reply_that_is_cut_inside_a_character_keeps_the_others(plain, tmp_path):
    count = len(plain.prompter.encode_text("🌧🌧")) - 1
    assert plain.chat("🌧🌧", max_tokens=count) == ("", "🌧\ufffd", [], "length")

    pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    decode, data = Vocabulary(BackboneConfig(model=str(tmp_path))).decode, list("天气🌧".encode())
    for count in (7, 8, 9):
        stream = TextStream(decode, [])
        sent = [
            stream.add(Delta(None, [byte], "length" if n == count else None))
            for n, byte in enumerate(data[:count], 1)
        ]
        assert "".join(sent) == decode(data[:count]) == "天气\ufffd"
