"""OpenAI's API, with the same tests on every engine. Those on vLLM need `make test-vllm`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import jsonschema
import numpy as np
import openai
import pytest
import torch
from handmade import SYSTEM
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel
from scipy.special import logit
from serving import (
    VLLM,
    ask,
    base_of,
    chat,
    check_replies,
    reference,
    reference_text,
    routed_questions,
    served,
    stock_vllm,
)
from tiny import DEMO_ROWS, backbone_of, reference_model

from router_core import Router
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import resolve_model
from router_core.bundle.confidence import PERCENTS, Calibration
from router_core.bundle.draft import Draft
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import pin
from router_core.bundle.publishing import publish
from router_core.inference.chat import split_chat
from router_core.vllm.client import SERVING_FLAGS

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": CITY}}]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
WEIGHTS = 1, 0.1, 0.1, 0.5
QUESTION, ANSWER = "Rain in Oslo or Rome?", "Only in Oslo."
CALLS = [{"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
RESULTS = ["yes", "no"]
SCHEMAS = [
    {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    },
    {
        "type": "array",
        "items": {"type": "integer", "minimum": -5, "maximum": 40},
        "minItems": 1,
        "maxItems": 3,
    },
    {"enum": ["晴れ", 'a "quote"', 3, None]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"anyOf": [{"type": "null"}, {"type": "number", "minimum": 0, "maximum": 1}]},
    {"type": "string", "format": "ipv4"},
    {"$defs": {"n": {"const": 1}}, "type": "array", "prefixItems": [{"$ref": "#/$defs/n"}], "items": False},
    CITY | {"additionalProperties": False},
    {"type": "object"},
]


@pytest.fixture(scope="module")
def talking(bundle, tmp_path_factory):
    """A bundle whose base model knows one tool loop by heart."""
    folder = shutil.copytree(bundle(), tmp_path_factory.mktemp("talking") / "bundle")
    base = str(shutil.copytree(base_of(folder), folder.with_name("model")))
    model, prompter = reference_model(base), backbone_of(base_of(folder)).prompter
    called = {"role": "assistant", "tool_calls": CALLS}
    results = [{"role": "tool", "content": result} for result in RESULTS]
    written = "\n".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in CALLS)
    examples = []
    for later, reply in (([], written), ([called, *results], ANSWER)):
        history, question, later = split_chat([*chat(QUESTION), *later])
        prompt = prompter.chat(history, question, TOOLS, later, limit=500).ids
        reply = [*prompter.encode_text(reply), prompter.end_of_turn]
        examples.append((torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])))
    for part in (model.model.embed_tokens, model.model.layers[:2]):  # the router reads these
        part.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for ids, labels in examples * 120:
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(base)
    manifest = json.loads((folder / "bundle.json").read_text())
    manifest["base"] = pin(resolve_model(BackboneConfig(model=base, device="cpu"))).model_dump()
    (folder / "bundle.json").write_text(json.dumps(manifest))
    calibration = Calibration(weights=WEIGHTS, experts=["c1"], thresholds=[None] * len(PERCENTS))
    draft = Draft.derived_from(Bundle.open(folder), files=calibration.to_file())
    return publish(draft, folder.with_name("calibrated")).folder


@pytest.fixture(
    scope="module",
    params=["embedded", *(pytest.param(name, marks=pytest.mark.vllm) for name in ("inside", "upstream"))],
)
def client(request, talking):
    with ExitStack() as stack:
        flags = []
        if request.param == "inside":
            flags = ["--engine=vllm", f"--vllm-executable={VLLM}", "--vllm-routing=inside"]
        if request.param == "upstream":
            vllm = stack.enter_context(stock_vllm(base_of(talking), talking.with_name("log"), *SERVING_FLAGS))
            flags = [f"--upstream={vllm.base_url}"]
        yield stack.enter_context(served(talking, *flags))


def complete(client, messages, stream=False, **options):
    """A stream is put together by OpenAI's own client."""
    options = {"model": "base", "messages": messages, **options}
    if not stream:
        return client.chat.completions.create(**options)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def test_concurrent_replies_equal_peft(client, talking, trained):
    check_replies(client, talking, routed_questions(trained, each=2))


def test_a_schema_that_proves_too_complex_in_mid_reply_gets_a_400(client):
    hard = {"type": "string", "pattern": "^(a?){1000}a{1000}$"}
    schema = {"type": "array", "prefixItems": [{"const": "first"}, hard], "minItems": 2}
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    with pytest.raises(openai.BadRequestError, match="could not be followed"):
        complete(client, chat("hello"), response_format=format, max_tokens=40)


def test_cached_tokens_are_reported_and_belong_to_one_expert(client):
    def cached(expert, question):
        reply = complete(client, [*SYSTEM, *chat(question)], model=expert, max_tokens=2)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached("c0", "Rain?") == cached("c1", "Rain?") == 0
    assert 128 <= cached("c0", "Snow?") < 230
    response = client.responses.create(model="c1", input=[*SYSTEM, *chat("Hail?")], max_output_tokens=2)
    assert 128 <= response.usage.input_tokens_details.cached_tokens < response.usage.input_tokens


@pytest.mark.parametrize("model", ["auto", "c2"])
def test_a_prompt_is_cached_only_for_its_own_salt(client, model):
    messages = [{"role": "system", "content": f"For {model}. {SYSTEM[0]['content']}"}, *chat("Sleet?")]

    def cached(salt, responses=False):
        options = {"model": model, "extra_body": {"cache_salt": salt and f"{model}/{salt}"}}
        if responses:
            usage = client.responses.create(input=messages, max_output_tokens=1, **options).usage
            return usage.input_tokens_details.cached_tokens
        return complete(client, messages, max_tokens=1, **options).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("b"), cached("c", responses=True), cached(None)] == [0] * 4
    assert min(cached("a"), cached("b", responses=True), cached(None)) >= 128


def calls_of(message):
    return [
        {"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in message.tool_calls
    ]


def route_of(client, messages, **options):
    return client.post("/route", body={"messages": messages, **options}, cast_to=httpx.Response).json()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_parallel_calls(client, stream):
    (first,) = complete(client, chat(QUESTION), stream, tools=TOOLS).choices
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert calls_of(first.message) == CALLS
    ids = [call.id for call in first.message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": i, "content": r} for i, r in zip(ids, RESULTS, strict=True)]
    (second,) = complete(
        client, [*chat(QUESTION), first.message.model_dump(), *results], stream, tools=TOOLS
    ).choices
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", ANSWER, None)


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_through_langchain(client, stream, responses):
    model = ChatOpenAI(
        model="base",
        base_url=str(client.base_url),
        api_key=client.api_key,
        streaming=stream,
        use_responses_api=responses,
    ).bind_tools(TOOLS)
    called = model.invoke(QUESTION)
    assert [{"name": call["name"], "arguments": call["args"]} for call in called.tool_calls] == CALLS
    results = [ToolMessage(r, tool_call_id=c["id"]) for r, c in zip(RESULTS, called.tool_calls, strict=True)]
    assert model.invoke([HumanMessage(QUESTION), called, *results]).text == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_through_responses(client, stream):
    def respond(items):
        options = {"model": "base", "input": items, "tools": FLAT_TOOLS}
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            numbers = [event.sequence_number for event in events]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    first = respond(QUESTION)
    assert [{"name": item.name, "arguments": json.loads(item.arguments)} for item in first.output] == CALLS
    outputs = [
        {"type": "function_call_output", "call_id": item.call_id, "output": result}
        for item, result in zip(first.output, RESULTS, strict=True)
    ]
    second = respond([*chat(QUESTION), *(item.to_dict() for item in first.output), *outputs])
    assert (second.status, second.output_text) == ("completed", ANSWER)
    openai.types.responses.Response.model_validate(second.to_dict())


def test_the_choice_of_tools(client):
    def choose(question, **options):
        return complete(client, chat(question), **{"tools": TOOLS, "max_tokens": 150, **options}).choices[0]

    assert calls_of(choose(QUESTION, tool_choice="required").message) == CALLS
    assert calls_of(choose(QUESTION, parallel_tool_calls=False).message) == CALLS[:1]
    assert choose(QUESTION, tool_choice="none").message.tool_calls is None
    other = [*TOOLS, {"type": "function", "function": {"name": "sleep"}}]
    named = choose(QUESTION, tools=other, tool_choice={"type": "function", "function": {"name": "sleep"}})
    assert (named.finish_reason, calls_of(named.message)) == (
        "tool_calls",
        [{"name": "sleep", "arguments": {}}],
    )
    for expert in ("auto", "c1"):
        (call,) = calls_of(
            choose("Tell a joke.", model=expert, tool_choice="required", parallel_tool_calls=False).message
        )
        assert call in CALLS


@pytest.mark.parametrize("count", [60, pytest.param(200, marks=pytest.mark.long)])
def test_sampled_replies_follow_their_schemas(client, count):
    def one(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        options = {"temperature": 1.5, "seed": seed, "max_tokens": 40, "model": f"c{seed % 3}"}
        format = {"type": "json_object"} if schema == {"type": "object"} else format
        (choice,) = complete(client, chat("hello"), seed % 4 == 0, response_format=format, **options).choices
        if choice.finish_reason != "length":
            jsonschema.validate(
                json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
            )
            return choice.message.content
        return None

    with ThreadPoolExecutor(16) as pool:
        finished = list(filter(None, pool.map(one, range(count))))
    assert len(finished) >= 0.75 * count and len(set(finished)) >= 0.3 * count


def test_the_clients_parse_helpers(client):
    class Verdict(BaseModel):
        ok: bool

    reply = client.chat.completions.parse(model="auto", messages=chat("hello"), response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert isinstance(
        client.responses.parse(model="auto", input="hello", text_format=Verdict).output_parsed, Verdict
    )


def reference_logits(folder, question, generated):
    model, tokenizer = reference(folder, "c1")
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt + generated])).logits[0, -1], prompt, tokenizer


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 1.5},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"300": 100, "301": 99.9}, "frequency_penalty": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_penalties_follow_their_definitions(client, talking, options):
    def expected(question):
        generated = []
        for _ in range(16):
            logits, prompt, tokenizer = reference_logits(talking, question, generated)
            for token, bias in options.get("logit_bias", {}).items():
                logits[int(token)] += bias
            for token in {*prompt, *generated}:
                logits[token] *= options.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
            for token in set(generated):
                logits[token] -= options.get("presence_penalty", 0)
                logits[token] -= options.get("frequency_penalty", 0) * generated.count(token)
            generated.append(int(logits.argmax()))
            if generated[-1] in tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"]):
                break
        return tokenizer.decode(generated, skip_special_tokens=True)

    # The option must change the reply, or ignoring it would pass.
    replies = (
        (question, expected(question)) for question in ("hello", *(r["question"] for r in DEMO_ROWS[::50]))
    )
    question, wanted = next((q, text) for q, text in replies if text != reference_text(talking, "c1", q, 16))
    assert ask(client, question, model="c1", max_tokens=16, extra_body=options)[0] == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_the_models_own(client, talking, stream):
    options = {"logprobs": True, "top_logprobs": 3, "logit_bias": {"300": 100}, "max_tokens": 4}
    (choice,) = complete(client, chat("hello"), stream, model="c1", temperature=0.5, **options).choices
    places = choice.logprobs.content
    assert b"".join(bytes(place.bytes) for place in places).decode(errors="replace") == choice.message.content
    assert len(places) == 4
    for number, place in enumerate(places):
        expected = reference_logits(talking, "hello", [300] * number)[0].log_softmax(dim=0)
        assert place.logprob == pytest.approx(float(expected[300]), abs=5e-3)
        best = [top.logprob for top in place.top_logprobs]
        assert best == pytest.approx(expected.topk(3).values.tolist(), abs=5e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_the_confidence_has_the_end_token_the_distance_and_the_vote(client, talking, trained, stream):
    question = next(text for text, expert in routed_questions(trained).items() if expert == "c1")
    (route,), end = Router.load(talking).route(question), backbone_of(base_of(talking)).prompter.end_of_turn
    odds = reference_logits(talking, question, [])[0].double().softmax(dim=0)[end].logit()
    expected = np.dot(WEIGHTS, [1, odds, -route.distance, route.confidence])

    options = {"model": "auto", "messages": chat(question), "logit_bias": {str(end): 100}, "stream": stream}
    reply = client.chat.completions.create(**options)
    last = [*reply][-1] if stream else reply
    assert logit(last.route["answer_confidence"]) == pytest.approx(expected, abs=5e-3)
    assert last.choices[0].logprobs is None


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}])
def test_n_gives_different_samples_unless_one_token_is_left(client, talking, narrow):
    def texts(stream, **options):
        reply = complete(
            client, chat("hello"), stream, model="c1", n=4, max_tokens=8, temperature=2, seed=1, **options
        )
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        return [choice.message.content for choice in reply.choices]

    assert len(set(texts(False))) == 4 and texts(False) == texts(True)
    assert set(texts(False, extra_body=narrow)) == {reference_text(talking, "c1", "hello")}


def test_a_prompt_may_fill_the_context_and_is_routed_as_in_evaluation(client, talking):
    question, router = "What is the weather like in Oslo today? " * 18, Router.load(talking)
    (route,) = router.route(question)
    reply = complete(client, chat(question), model="auto", max_tokens=8)
    assert 256 < reply.usage.prompt_tokens < 500 and reply.dropped_messages == 0
    assert reply.route["expert_id"] == route_of(client, chat(question))["expert_id"] == route.expert_id
    assert reply.choices[0].message.content == reference_text(talking, route.expert_id, question)
    assert ask(client, question, model="c1")[0] == reference_text(talking, "c1", question)


@pytest.mark.parametrize(
    "reply",
    ["Done.", "Done, as you asked. " * 18, "Done. " * 5000],
    ids=["short", "long", "over the context"],
)
def test_a_follow_up_and_a_tool_result_go_to_their_openings_expert(client, talking, trained, reply):
    router, calling = Router.load(talking), {"role": "assistant", "tool_calls": CALLS[:1]}
    for question, expert in routed_questions(trained, each=1).items():
        followed = [*chat(question), {"role": "assistant", "content": reply}, *chat("?")]
        for messages in (followed, [*followed, calling, {"role": "tool", "content": "yes"}]):
            answered = complete(client, messages, model="auto", max_tokens=1)
            assert answered.route["expert_id"] == route_of(client, messages)["expert_id"] == expert
            assert answered.route["confidence"] == pytest.approx(
                router.route([messages])[0].confidence, abs=0.02
            )


def test_the_route_can_be_asked_for_and_names_the_bundle(client, talking):
    reply = complete(client, chat("Play some jazz"), model="auto", max_tokens=1)
    route = route_of(client, chat("Play some jazz"))
    names = reply.route.keys() - {"answer_confidence", "handover"}
    assert {n: route[n] for n in names} == pytest.approx({n: reply.route[n] for n in names}, abs=1e-3)
    assert route["system_fingerprint"] == reply.system_fingerprint
    assert route_of(client, chat("Play some jazz"), model="c2")["expert_id"] == "c2"
