"""What the server accepts, what it refuses, and its limits."""

import asyncio
import json
import shutil
from unittest.mock import patch

import httpx
import pytest
from scripted import Scripted
from serving import chat, served
from templates import prompter_with
from tiny import DEMO_ROWS, write_jsonl

from router_core import InputError, Router
from router_core.backbone.tokenizing import Vocabulary
from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_service
from router_core.errors import EngineError
from router_core.inference.request import GenerationRequest, forced_route
from router_core.serving.config import ServerOptions
from router_core.vllm.client import VllmClient

CONTEXT = 1000
MEGABYTE = "lorem ipsum " * 85_000


def tool(**function):
    return [{"type": "function", "function": {"name": "f", **function}}]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def exchanges(count, text="Tell me more about it."):
    roles = ("user", "assistant")
    return [{"role": role, "content": f"{text} ({n})"} for n in range(count) for role in roles]


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return prompter_with("qwen2.5", tmp_path_factory.mktemp("model"), CONTEXT, max_tokens=128)


@pytest.fixture(scope="module")
def server(prompter, tmp_path_factory):
    return Scripted(prompter, tmp_path_factory.mktemp("bundle"), max_requests=4)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        ({"store": True}, "store"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"n": 5}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
        ({"tools": tool(strict=True, parameters={"properties": [1]})}, "tools"),
        (schema({"type": "array", "minItems": 10**9}), "response_format"),
        (schema({"prefixItems": [{"type": "array", "maxItems": 4000}] * 100}), "response_format"),
        ({"max_output_tokens": 5}, "max_output_tokens"),
        ({"stream_options": {"continuous_usage_stats": True}}, "continuous_usage_stats"),
        ({"path": "responses", "response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": tool(strict=True, parameters={"properties": {"a": {"not": {"const": 1}}}})}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": tool(), "tool_choice": "always"}, "tool_choice"),
        ({"tools": tool(), "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "array", "uniqueItems": True}), "response_format"),
        (schema({"$ref": "#/$defs/missing"}), "response_format"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (
            {
                "messages": [
                    *chat("Hi"),
                    {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": "\\ud83d"}'}},
                ]
            },
            "messages",
        ),
        ({"path": "responses", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"path": "responses", "reasoning": {"effort": "low"}}, "reasoning"),
        ({"path": "responses", "include": ["file_search_call.results"]}, "include"),
        ({"path": "responses", "input": [{"type": "item_reference", "id": "x"}]}, "input"),
        ({"path": "responses", "input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"path": "responses", "text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"path": "route", "messages": []}, "messages"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(server, body, param):
    response = server.post(**body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], param in error["message"]) == (400, param, True)


def test_options_that_ask_for_nothing_pass_and_an_unknown_one_is_logged_once(server, caplog):
    harmless = {"user": "u", "store": False, "reasoning_effort": "none", "audio": None, "top_k": -1}
    harmless |= {"chat_template_kwargs": {"enable_thinking": False}, "tool_choice": "none", "trace": 1}
    assert server.chat("Hello", **harmless)[1] == "Hello"
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        "A request has the unknown option 'trace', which is ignored."
    ]


def test_an_option_can_be_ignored_on_purpose(prompter, tmp_path):
    assert Scripted(prompter, tmp_path, ignored=["store"]).chat("Hello", store=True)[1] == "Hello"
    with pytest.raises(InputError, match="Did you mean 'store'"):
        ServerOptions(ignored=["stor"])


def test_a_chat_may_end_with_any_role(server):
    for role in ("developer", "system", "assistant"):
        server.chat("Hello", messages=[*chat("Hi"), {"role": role, "content": "Be kind."}])
        assert f"{role.replace('developer', 'system')}\nBe kind." in server.prompt()
        assert server.requests[0].prompt.text == "Hi"


def test_what_real_clients_send_is_read(server):
    huge = {"type": "array", "items": {"type": "string"}, "maxItems": 2**31 - 1}
    assert server.chat('["a"]', stop="", **schema(huge))[1] == '["a"]'
    server.chat("Hello", messages=[*chat("Hi"), {"role": "tool", "content": []}])
    assert "<tool_response></tool_response>" in server.prompt()
    server.chat("Hello", messages=[{"role": "system", "content": "Write a poem."}])
    assert server.requests[0].prompt.text == "Write a poem."


def test_a_line_separator_in_vllms_text_does_not_end_its_event(prompter):
    choice = {"text": "a\u2028b\x85", "token_ids": [5], "finish_reason": "stop"}
    stream = f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\ndata: [DONE]\n\n"

    async def run():
        client = VllmClient("http://127.0.0.1")
        client._transport, client._mounts = (
            httpx.MockTransport(lambda _: httpx.Response(200, text=stream)),
            {},
        )
        return [
            news
            async for news in client.complete(None, GenerationRequest(prompter.chat([], "Hi", []), 1), [])
        ]

    assert asyncio.run(run()) == [([5], "stop", [], 0)]


def test_only_allowed_pages_may_call(prompter, server, tmp_path):
    page, preflight = "https://app.example.com", {"Access-Control-Request-Method": "POST"}
    preflight |= {"Access-Control-Request-Headers": "authorization,content-type"}

    def allowed(own, origin, method="OPTIONS"):
        response = own.http.request(method, "/v1/responses", headers={"Origin": origin, **preflight})
        return response.status_code, response.headers.get("access-control-allow-origin")

    own = Scripted(prompter, tmp_path, key="secret", origins=[page])
    assert [allowed(own, page), allowed(own, page, "POST")] == [(200, page), (401, page)]
    assert allowed(own, "https://example.org")[1] is allowed(server, page)[1] is None
    for wrong in (f"{page}/", "app.example.com"):
        with pytest.raises(InputError, match="without a path"):
            ServerOptions(origins=[wrong])


def test_old_exchanges_are_dropped_only_beyond_the_context_and_counted(server):
    system = {"role": "system", "content": "Be kind."}
    server.chat("Hello", messages=[system, *exchanges(8), *chat("And?")])
    assert server.whole.dropped_messages == 0 and server.whole.usage.prompt_tokens > 256

    messages = [system, *exchanges(200), *chat("And?")]
    server.chat("Hello", messages=messages, max_tokens=100)
    assert CONTEXT - 160 < server.whole.usage.prompt_tokens <= CONTEXT - 100
    assert "Be kind." in server.prompt() and "(199)" in server.prompt()
    assert server.whole.dropped_messages == 400 - server.prompt().count("Tell me more")

    assert server.post("responses", input=messages).json()["error"]["code"] == "context_length_exceeded"
    server.say("Hello")
    assert server.post("responses", input=messages, truncation="auto").json()["dropped_messages"] > 300


@pytest.mark.parametrize("limit", [None, 128])
def test_the_limit_on_a_prompt_is_exact(prompter, tmp_path, limit):
    own, most = Scripted(prompter, tmp_path, max_prompt_tokens=limit), limit or CONTEXT - 1
    count = most - len(prompter.chat([], "~", []).ids) + 1
    own.say("Hello")
    assert own.post(messages=chat("~" * count)).json()["usage"]["prompt_tokens"] == most
    assert f"longer than {most} tokens" in own.post(messages=chat("~" * (count + 1))).text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"messages": [{"role": "system", "content": MEGABYTE}, *exchanges(50), *chat("Hi")]}, 400),
        ({"messages": [*chat("Hi"), {"role": "tool", "content": MEGABYTE}]}, 400),
        ({"tools": tool(description=MEGABYTE)}, 400),
        ({"messages": [*exchanges(500, MEGABYTE[:900]), *chat("Hi")]}, 200),
    ],
    ids=["system", "result", "tools", "history"],
)
def test_little_of_a_megabyte_is_ever_tokenized(server, body, status):
    server.say("Hello")
    with (
        patch.object(Vocabulary, "encode", autospec=True, side_effect=Vocabulary.encode) as encode,
        patch.object(Vocabulary, "encode_text", autospec=True, side_effect=Vocabulary.encode_text) as bare,
    ):
        assert server.post(**body).status_code == status
    texts = [call.args for call in encode.call_args_list + bare.call_args_list if call.args[1] != "Hello"]
    assert 0 < sum(len(text) for _, text in texts) < 30_000
    assert server.prompter.vocabulary not in [vocabulary for vocabulary, _ in texts]  # small requests use it


def test_others_go_on_while_a_long_prompt_is_read_and_when_a_schema_fails(bundle):
    class Impossible:
        def start(self):
            return self

        def compute_logit_bias(self):
            return b"\1"

        def consume_token(self, token):
            return False

        def get_error(self):
            return "too complex"

    async def run():
        async with start_service(Bundle.open(bundle()), EngineOptions()) as service:
            route, order = forced_route(service.bundle, "c0"), []

            async def one(name, text, **options):
                prompt = service.prompter.chat([], text, [], limit=500)
                try:
                    async for _ in service.engine.stream(GenerationRequest(prompt, 1, route, **options)):
                        order.append(name)
                except EngineError as error:
                    order.append(str(error))

            requests = (
                one("long", "~" * 450, long=True),
                one("", "Hi", grammar=Impossible()),
                one("short", "Hi"),
            )
            await asyncio.gather(*requests, one("less long", "~" * 100, long=True))
            return order

    assert asyncio.run(run()) == [
        "The schema could not be followed: too complex",
        "short",
        "less long",
        "long",
    ]


def test_an_unsure_prompt_falls_back_in_every_command(bundle, cli, tmp_path):
    questions = [row["question"] + " please" for row in DEMO_ROWS[::8]]
    routes = dict(zip(questions, Router.load(bundle()).route(questions), strict=True))
    near = sorted((q for q in questions if not routes[q].fallback), key=lambda q: routes[q].confidence)
    unsure, sure = near[0], near[-1]
    flag = f"--min-confidence={(routes[unsure].confidence + routes[sure].confidence) / 2}"
    expected = ["general", routes[sure].expert]

    assert [
        json.loads(line)["expert"] for line in cli("route", bundle(), unsure, sure, flag).splitlines()
    ] == expected
    file = write_jsonl(tmp_path / "rows.jsonl", [{"question": q, "answer": "Yes."} for q in (unsure, sure)])
    scores = json.loads(cli("evaluate", bundle(), file, flag, "--format=json"))
    assert {row["expert"] for row in scores} == {"overall", *expected}
    with served(bundle(), flag) as client:
        replies = [
            client.chat.completions.create(model="auto", messages=chat(q), max_tokens=1)
            for q in (unsure, sure)
        ]
    assert [(reply.model, reply.route["fallback"]) for reply in replies] == [
        ("general", True),
        (expected[1], False),
    ]


def test_the_fingerprint_follows_a_bundles_content_and_not_its_place(bundle, tmp_path):
    folders = bundle(), shutil.copytree(bundle(), tmp_path / "copy"), bundle("average")
    first, copy, other = (Bundle.open(folder).fingerprint for folder in folders)
    assert first == copy != other
