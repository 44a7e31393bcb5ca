import asyncio
import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from reloads import put
from serving import ask, chat, metric, reference_text, routed_questions, served
from tiny import backbone_of

from router_core import InputError
from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_service
from router_core.errors import EngineError
from router_core.inference.chat import split_chat
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, GenerationRequest, forced_route
from router_core.serving.config import ServerOptions
from router_core.serving.reply_text import TextStream
from router_core.serving.server import create_app
from router_core.vllm.adapters import adapter_copies
from router_core.vllm.client import News, VllmClient, adapter_name
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import memory_share
from router_core.vllm.outside import OutsideEngine, StockVllm
from router_core.vllm.process import _while_running

GOOD = {"model": "auto", "messages": chat("hello"), "max_tokens": 2}


@pytest.fixture(scope="module")
def client(bundle):
    with served(bundle()) as client:
        yield client


@pytest.fixture(scope="module")
def http(client):
    with httpx.Client(
        base_url=str(client.base_url).removesuffix("v1/"), headers={"Authorization": "Bearer test-key"}
    ) as http:
        yield http


def settled_metrics(http):
    for _ in range(200):
        if not metric(text := http.get("/metrics").text, "funnel_router_requests_running"):
            return text
        time.sleep(0.05)
    raise AssertionError("a request never ended")


@pytest.mark.parametrize("stream", [False, True])
def test_concurrent_replies_equal_peft_and_name_their_expert(client, trained, bundle, stream):
    questions = routed_questions(trained, each=3)
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda question: ask(client, question, stream), questions))
    assert replies == [(reference_text(bundle(), expert, q), expert) for q, expert in questions.items()]


def test_it_listens_on_loopback_and_a_listed_name_forces_its_expert(client, bundle):
    assert client.base_url.host == "127.0.0.1"
    auto, *names = [model.id for model in client.models.list()]
    assert auto == client.models.retrieve("auto").id == "auto"
    for name, expert in zip(names, ["c0", "c1", "c2", "trunk", "base"], strict=True):
        reply = client.chat.completions.create(model=name, messages=chat("hello"), max_completion_tokens=8)
        assert (reply.model, reply.choices[0].message.content) == (
            name,
            reference_text(bundle(), expert, "hello"),
        )


def test_usage_is_counted_and_control_tokens_stay_text(client, tiny):
    prompter = backbone_of(tiny("llama")).prompter

    def usage(text):
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**GOOD | {"messages": messages} | options)
        assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.completion_tokens) == (
            "length",
            [],
            2,
        )
        return last.usage.prompt_tokens

    assert usage("7<|end|>") - usage("7") == len(prompter.encode_text("<|end|>")) > 1


def test_the_result_of_a_tool_is_answered_and_is_part_of_the_prompt(http):
    request = json.loads(Path(__file__).with_name("cases").joinpath("tool_result_request.json").read_text())

    def prompt_tokens():
        response = http.post("/v1/chat/completions", json=request)
        assert response.status_code == 200, response.text
        return response.json()["usage"]["prompt_tokens"]

    short = prompt_tokens()
    request["messages"][-1]["content"] += " at 7"
    assert prompt_tokens() > short


def test_a_stop_string_ends_the_reply(client):
    whole, _ = ask(client, "hello", max_tokens=20)
    stop = whole[len(whole) // 2 :][:3]
    for stream in (False, True):
        assert ask(client, "hello", stream, max_tokens=20, stop=stop)[0] == whole[: whole.index(stop)]


def test_a_stream_holds_back_half_characters_and_what_may_become_a_stop():
    stream = TextStream(lambda tokens: bytes(tokens).decode(errors="replace"), ["END"])
    pieces = [stream.add(Delta(None, [byte], None)) for byte in "天ENoEND".encode()]
    assert (pieces, stream.finish) == (["", "", "天", "", "", "ENo", "", "", ""], "stop")


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b"{oops", 400, "invalid_request"),
        (b"[" * 100_000, 400, "invalid_request"),
        (b'{"model": "auto", "messages": [{"role": "user", "content": "\\ud83d"}]}', 400, "invalid_request"),
        (b" " * (1 << 20) + b"{}", 413, "request_too_large"),
        ({"messages": []}, 400, "invalid_request"),
        ({"messages": [{"role": "assistant", "content": "hi"}]}, 400, "invalid_request"),
        ({"messages": [{"role": ["user"], "content": "hi"}]}, 400, "invalid_request"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "invalid_request"),
        ({"messages": chat("word " * 500)}, 400, "context_length_exceeded"),
        ({"messages": chat("word " * 200_000)}, 400, "context_length_exceeded"),
        ({"max_tokens": 0}, 400, "invalid_request"),
        ({"temperature": "hot"}, 400, "invalid_request"),
        ({"best_of": 2}, 400, "unsupported_parameter"),
        ({"model": "gpt-4"}, 404, "model_not_found"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_an_openai_error(http, body, status, code):
    content = {"content": body} if isinstance(body, bytes) else {"json": GOOD | body}
    response = http.post("/v1/chat/completions", **content)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_everything_but_health_needs_the_key(client, http):
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"), "hello")
    statuses = [
        httpx.get(http.base_url.join(path)).status_code for path in ("/health", "/metrics", "/v1/models")
    ]
    assert statuses == [200, 401, 401]
    assert http.get("/v1/nothing").json()["error"]["code"] == "unknown_url"


@pytest.mark.parametrize("count", [100, pytest.param(500, marks=pytest.mark.long)])
def test_many_requests_from_16_clients_with_hang_ups(client, http, trained, bundle, count):
    questions = routed_questions(trained, each=5)
    expected = {q: (reference_text(bundle(), expert, q), expert) for q, expert in questions.items()}

    def one(number):
        question = random.Random(number).choice(list(questions))
        if number % 5:
            return ask(client, question, stream=number % 2 == 0) == expected[question]
        with client.chat.completions.create(model="auto", messages=chat(question), stream=True) as chunks:
            return next(chunks).route["expert_id"] == questions[question]

    def load(count):
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(one, range(count)))
        return settled_metrics(http)

    before, after = load(100), load(count)

    def growth(name):
        return metric(after, name) - metric(before, name)

    assert growth("funnel_router_requests_total") == count
    assert metric(after, 'funnel_router_requests_total{status="5') == 0
    assert growth('funnel_router_requests_total{status="499"') > count / 10
    assert growth('funnel_router_tokens_total{kind="completion"') < count * 12  # abandoned replies ended
    assert growth("process_resident_memory_bytes") < 10e6


def test_a_surplus_request_gets_429_and_a_failed_step_spoils_no_later_one(bundle):
    def fail(*_):
        raise MemoryError

    async def run():
        async with start_service(Bundle.open(bundle()), EngineOptions()) as service:
            transport = httpx.ASGITransport(create_app(service, ServerOptions(max_requests=2), key=None))
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                first = await asyncio.gather(
                    *(http.post("/v1/chat/completions", json=GOOD) for _ in range(3))
                )
                with service.engine._core.backbone.blocks[3].register_forward_hook(fail):
                    failed = await http.post("/v1/chat/completions", json=GOOD)
                return first, failed, await http.post("/v1/chat/completions", json=GOOD)

    first, failed, later = asyncio.run(run())
    assert [response.status_code for response in [*first, failed, later]] == [200, 200, 429, 502, 200]
    assert first[2].headers["Retry-After"] == "1"
    assert later.json()["choices"] == first[0].json()["choices"]


def fake_vllm(folder, version, *arguments):
    """It prints its version and exits, and leaves its last command line in the file `called`."""
    (folder / "vllm").write_text(f'#!/bin/sh\necho "$@" > {folder}/called\necho {version}\n')
    (folder / "vllm").chmod(0o755)
    return VllmConfig(executable=str(folder / "vllm"), arguments=[*arguments])


@pytest.mark.parametrize(
    ("kind", "version", "arguments", "reason"),
    [
        (("funnel", "all_layers"), "0.33.0", [], "the experts differ below the routing layer"),
        (("encoder", "plugin"), "0.33.0", [], "the bundle routes by an external encoder"),
        ((), "0.34.0", [], "our vLLM worker needs vLLM 0.33.0, and this one is 0.34.0"),
        (
            (),
            "0.33.0",
            ["--tensor-parallel-size=2"],
            "our vLLM worker does not support --tensor-parallel-size=2",
        ),
        ((), "0.33.0", [], None),
    ],
)
def test_a_stock_vllm_is_started_where_routing_inside_cannot_work(
    bundle, tmp_path, caplog, monkeypatch, kind, version, arguments, reason
):
    def start(way):
        options = EngineOptions("vllm", vllm=fake_vllm(tmp_path, version, *arguments), vllm_routing=way)
        asyncio.run(start_service(Bundle.open(bundle(*kind)), options).__aenter__())

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    caplog.set_level("INFO", "router_core")
    with pytest.raises(InputError, match=f"did not start(?s:.*){version}"):
        start("auto")
    called = (tmp_path / "called").read_text()
    assert (reason or "Routing inside vLLM") in caplog.text
    assert ("--lora-modules c0-" in called, "--worker-cls" in called) == (bool(reason), not reason)
    with pytest.raises(InputError, match=reason or "did not start"):
        start("inside")


def test_vllm_leaves_gpu_memory_for_the_router():
    gigabyte = 2**30
    assert memory_share(79 * gigabyte, 80 * gigabyte, 1024) == 0.9
    assert memory_share(15 * gigabyte, 24 * gigabyte, 1024) == 0.5
    with pytest.raises(InputError, match="no GPU memory for vLLM"):
        memory_share(3 * gigabyte, 24 * gigabyte, 1024)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upstream": "127.0.0.1:8001"}, "must be an http"),
        ({"upstream": "http://127.0.0.1:port"}, "must be an http"),
        ({"upstream": "http://me:secret@127.0.0.1"}, "no password"),
        ({"engine": "vllm", "device": "cpu", "vllm_routing": "inside"}, "CUDA_VISIBLE_DEVICES"),
        ({"engine": "vllm", "vllm": VllmConfig(executable="/no/vllm")}, "no vLLM executable"),
    ],
)
def test_bad_options_are_refused(bundle, options, message):
    with pytest.raises(InputError, match=message):
        asyncio.run(start_service(Bundle.open(bundle()), EngineOptions(**options)).__aenter__())


def test_the_death_of_vllm_ends_the_server_with_its_log(tmp_path):
    async def run(process):
        async with _while_running(process, tmp_path / "log"):
            await asyncio.sleep(60)

    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-c", "exit('MemoryError: no memory' + 99 * '\\n.')"], stderr=log
        ) as process,
        pytest.raises(EngineError, match=r"has stopped(?s:.*)no memory"),
    ):
        asyncio.run(run(process))


def test_an_upstream_gets_no_adapter_of_a_newer_export_and_routing_faults_are_the_engines(
    bundle, tmp_path, caplog
):
    core, loaded = LoadedBundle(Bundle.open(shutil.copytree(bundle(), tmp_path / "bundle"))), {}

    class Restarted(VllmClient):
        readable = Path("/")

        async def models(self):
            return [{"id": core.backbone.config.model}]

        async def complete(self, *_):
            yield News([5], "stop", [])

        async def load_adapter(self, name, folder):
            if not folder.is_relative_to(self.readable):
                raise EngineError("no such adapter")
            loaded[name] = adapter_name(name.partition("-")[0], folder)

    with ThreadPoolExecutor(1) as thread, adapter_copies() as adapters:
        vllm = StockVllm(Restarted("http://127.0.0.1:8001"), adapters, thread)
        engine = OutsideEngine(core, vllm, adapters.write(core.bundle))
        assert "--host 127.0.0.1 --port 8001" in engine.launch_command()
        vllm.client.readable = tmp_path
        asyncio.run(engine.connect())
        assert "vLLM reads the adapters from" in caplog.text and len(loaded) == 4
        request = GenerationRequest(
            core.backbone.prompter.chat([], "hello", []), 1, forced_route(core.bundle, "c0")
        )
        assert asyncio.run(anext(engine.stream(request))).tokens == [5]

        put(bundle("funnel", "all_layers"), tmp_path / "bundle")
        with pytest.raises(EngineError, match="which was replaced"):
            asyncio.run(anext(engine.stream(request)))
        with pytest.raises(EngineError, match="replaced while in use"):
            asyncio.run(engine.connect())
        del vllm.client.readable
        asyncio.run(engine.connect())
        assert list(loaded) == list(loaded.values())
        with core.backbone.blocks[0].register_forward_hook(lambda *_: 1 / 0), pytest.raises(EngineError):
            asyncio.run(
                anext(engine.stream(GenerationRequest(core.backbone.prompter.chat([], "hello", []), 1)))
            )


def test_a_reply_is_decoded_while_a_prompt_is_being_encoded(tiny):
    prompter = backbone_of(tiny("llama")).prompter
    tokens = prompter.encode_text("hello")
    prompter.text([])
    with ThreadPoolExecutor(1) as thread, prompter.vocabulary._lock:
        assert thread.submit(prompter.text, tokens).result(30) == "hello"


def test_empty_fields_of_a_message_are_dropped_and_broken_text_is_refused():
    echoed = {"role": "assistant", "content": "hi", "tool_calls": [], "refusal": None}
    assert split_chat([echoed, *chat("and?")]) == ([{"role": "assistant", "content": "hi"}], "and?", [])
    with pytest.raises(InputError, match="not valid Unicode"):
        split_chat("half \ud83d")
