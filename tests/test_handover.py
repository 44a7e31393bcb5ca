"""`serve --handover`, through the `openai` client, with a larger model on loopback."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest
from anyio.from_thread import start_blocking_portal
from reloads import until
from scripted import ROUTE, Scripted
from serving import chat, metric
from stub import Raw, completion, endpoint
from templates import prompter_with

from router_core import InputError, read_samples
from router_core.bundle.confidence import PERCENTS, Calibration
from router_core.endpoint.config import EndpointConfig

# `answer_confidence` is then the reply's own probability, and an accuracy is its own threshold.
CALIBRATION = Calibration(weights=(0, 1, 0, 0), experts=["c0"], thresholds=[p / 100 for p in PERCENTS])
FAR = replace(ROUTE, fallback=True)
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return prompter_with("qwen2.5", tmp_path_factory.mktemp("model"), 2000)


@pytest.fixture
def serving(prompter, tmp_path, monkeypatch):
    monkeypatch.setenv("LARGER_KEY", "larger-key")

    @contextmanager
    def started(reply=lambda _: completion("Theirs."), timeout=30, calibration=CALIBRATION, **options):
        with endpoint(reply) as (url, seen):
            larger = EndpointConfig(
                url=url, model="big", key_variable="LARGER_KEY", timeout=timeout, retries=0
            )
            server = Scripted(prompter, tmp_path, "client-key", calibration, handover=larger, **options)
            server.http.headers["Authorization"] = "Bearer client-key"
            server.client = openai.OpenAI(
                base_url="http://127.0.0.1/v1", api_key="client-key", http_client=server.http, max_retries=0
            )
            server.seen = seen
            with start_blocking_portal() as server.http.portal:  # one event loop for all requests
                yield server

    return started


def ask(server, stream, **options):
    """The text, who gave it, and why."""
    server.say("Ours.", "Ours.")
    options = {"model": "auto", "messages": chat("Hi"), "stream": stream} | options
    reply = server.client.chat.completions.create(**options)
    parts = [*reply] if stream else [reply]
    texts = [
        (choice.delta if stream else choice.message).content or "" for p in parts for choice in p.choices
    ]
    ((model, handover),) = {(part.model, part.route["handover"]) for part in parts}
    server.confidence = parts[-1].route["answer_confidence"]
    return "".join(texts), model, handover


def handovers(server, labels=""):
    return metric(server.http.get("/metrics").text, f"funnel_router_handovers_total{{{labels}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_sure_answer_is_kept_and_an_unsure_one_or_a_far_prompt_is_handed_over(serving, stream, tmp_path):
    log = tmp_path / "requests.jsonl"
    with serving(target_accuracy=0.8, request_log=log) as server:
        server.probability = 0.81
        assert ask(server, stream) == ("Ours.", "weather", None) and not server.seen
        assert server.confidence == pytest.approx(0.81)
        assert ask(server, stream, max_tokens=1) == ("Theirs.", "big", "unsure")  # a cut answer is wrong
        server.probability = 0.79
        assert ask(server, stream) == ("Theirs.", "big", "unsure") and server.confidence is None
        server.probability, server.routed, server.sent = 0.99, FAR, 0
        assert ask(server, stream) == ("Theirs.", "big", "far") and server.sent == 1
        assert ask(server, stream, model="weather") == ("Ours.", "weather", None) and not server.confidence
        assert (handovers(server, 'reason="unsure",result="answered"'), handovers(server)) == (2, 3)
        until(lambda: len(log.read_text().splitlines()) == 5)
    assert [sample.answer for sample in read_samples(log)] == ["Theirs."] * 3
    assert {request.key for request in server.seen} == {"Bearer larger-key"}
    assert "client-key" not in str([vars(request) for request in server.seen])


BROKEN = {
    "429": Raw(429, '{"error": {"message": "larger-key is over its limit"}}'),
    "breaks off": Raw(200, completion("Theirs.").body[:50], {"Content-Length": "500"}),
    "breaks off in a stream": Raw(200, 'data: {"choices": [{"delta": {"content": "The"}}]}\n\n'),
    "empty": completion(""),
    "unknown call": completion(None, "tool_calls", tool_calls=[CALL]),
    "times out": None,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_if_the_larger_model_fails_the_client_gets_our_answer_marked_so(serving, fault, caplog):
    over = threading.Event()
    with serving(lambda _: BROKEN[fault] or over.wait(60), timeout=30 if BROKEN[fault] else 0.2) as server:
        for server.routed in (ROUTE, FAR):
            assert {ask(server, stream) for stream in (False, True)} == {("Ours.", "weather", "failed")}
            assert server.confidence == pytest.approx(0.5)
        over.set()
        assert handovers(server) == 4 == 2 * handovers(server, 'reason="far",result="failed"')
    assert len(server.seen) <= 4 and "larger-key" not in caplog.text and "big is not used" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_tools_and_schemas_reach_the_larger_model_from_both_apis(serving, stream):
    def reply(request):
        return (
            completion(None, "tool_calls", tool_calls=[CALL])
            if "tools" in request.body
            else completion("[1]")
        )

    with serving(reply) as server:
        server.say("Ours.")
        tools = [{"type": "function", "function": FUNCTION}]
        assert server.chat("Ours.", tools=tools, seed=3) == (
            "",
            "",
            [("weather", {"city": "Oslo"})],
            "tool_calls",
        )
        assert server.seen[0].body.items() >= {"tools": tools, "seed": 3, "messages": chat("Hi")}.items()

        server.say("[2]")
        format = {"type": "json_schema", "name": "list", "schema": {"type": "array"}}
        asked = {"model": "auto", "input": "Hi", "text": {"format": format}, "stream": stream}
        response = server.client.responses.create(**asked)
        if stream:
            events = [*response]
            assert [e.delta for e in events if e.type == "response.output_text.delta"] == ["[1]"]
            response = events[-1].response
        assert (response.output_text, response.model, response.route["handover"]) == ("[1]", "big", "unsure")
        assert server.seen[-1].body["response_format"]["json_schema"]["schema"] == format["schema"]


def test_without_a_calibration_only_far_prompts_are_handed_over(serving):
    with serving(calibration=None) as server:
        assert ask(server, False) == ("Ours.", "weather", None) and server.confidence is None
        server.routed = FAR
        assert ask(server, False) == ("Theirs.", "big", "far")
    with (
        pytest.raises(InputError, match="--target-accuracy needs"),
        serving(calibration=None, target_accuracy=0.9),
    ):
        pass


def test_without_a_larger_model_the_last_chunk_has_the_confidence(prompter, tmp_path):
    server = Scripted(prompter, tmp_path, calibration=CALIBRATION)
    server.chat("One, two, three.")
    assert len(server.chunks) > 4 and 'logprob"' not in json.dumps(server.chunks)
    confidences = [chunk["route"]["answer_confidence"] for chunk in server.chunks]
    assert confidences[0] is None and confidences[-1] == pytest.approx(0.5)
    assert server.whole.route["answer_confidence"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target-accuracy=0.9"], "need --handover"),
        (["--handover=http://127.0.0.1:1/v1"], "needs --handover-model"),
        (["--handover=big", "--handover-model=big"], "--handover"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(cli, flags, message):
    with pytest.raises(InputError, match=message):
        cli("serve", "bundle", *flags)
