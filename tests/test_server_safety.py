"""No client can misuse the server, hold it or hide that it is broken."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from reloads import made, until
from scripted import ROUTE, Scripted
from serving import chat, metric
from templates import prompter_with

from router_core import InputError
from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_service
from router_core.errors import EngineError, EngineRefusal
from router_core.inference.grammar import Grammars
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, GenerationRequest, Logprobs
from router_core.inference.schema_trial import Trials
from router_core.serving.config import ServerOptions
from router_core.serving.server import create_app, http_server
from router_core.vllm.client import VllmClient
from router_core.vllm.outside import OutsideEngine

BODY = {"model": "auto", "messages": chat("Hi"), "max_tokens": 2}
PAGE = "https://app.example.com"
FROM_A_PAGE = [
    ({"Host": "evil.example.org:8000"}, 403),
    ({"Host": "localhost.example.org"}, 403),
    ({"Host": "127.0.0.1.example.org"}, 403),
    ({"Host": "evil.example.org", "Origin": "http://evil.example.org"}, 403),
    ({"Origin": "https://evil.example.org", "Content-Type": "text/plain"}, 403),
    ({"Origin": "http://127.0.0.1:3000"}, 403),
    ({"Origin": "null"}, 403),
    ({"Content-Type": "text/plain; application/json"}, 415),
    ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ({"Content-Type": ""}, 415),
]
FROM_A_CLIENT = [
    {"Host": "localhost:8000"},
    {"Host": "[::1]:8000"},
    {"Host": "192.0.2.7:8000"},
    {"Host": "LLM.example.com", "Origin": "https://llm.example.com"},
    {"Origin": PAGE},
    {"Content-Type": "Application/JSON; charset=utf-8"},
]


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return prompter_with("qwen2.5", tmp_path_factory.mktemp("model"), 1000)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return made(tiny("llama"), tmp_path_factory.mktemp("bundle"), 1)


def status(server, headers):
    server.say("Hello")
    return server.http.post("/v1/chat/completions", json=BODY, headers=headers).status_code


def test_without_a_key_a_web_page_gets_no_reply_and_adds_no_row(prompter, tmp_path):
    log = tmp_path / "requests.jsonl"
    server = Scripted(prompter, tmp_path, origins=[PAGE], hosts=["llm.example.com"], request_log=log)
    assert [(headers, status(server, headers)) for headers, _ in FROM_A_PAGE] == FROM_A_PAGE
    assert server.http.get("/metrics", headers=FROM_A_PAGE[0][0]).status_code == 403
    assert server.http.get("/health", headers=FROM_A_PAGE[0][0]).status_code == 200
    assert [status(server, headers) for headers in FROM_A_CLIENT] == [200] * len(FROM_A_CLIENT)
    until(lambda: log.read_text().count("\n") >= len(FROM_A_CLIENT))
    assert log.read_text().count("\n") == len(FROM_A_CLIENT)


def test_the_key_is_all_that_a_client_behind_a_proxy_needs(prompter, tmp_path):
    server, key = Scripted(prompter, tmp_path, key="secret"), {"Authorization": "Bearer secret"}
    assert {(status(server, h), status(server, h | key)) for h, _ in FROM_A_PAGE} == {(401, 200)}


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [
        *((key, ["--host=0.0.0.0"], "Set FUNNEL_ROUTER_API_KEY, or give") for key in (None, "", " ")),
        *((None, [f"--host={host}"], "or give --no-api-key") for host in ("", "0", "::", "192.0.2.7")),
        ("secret", ["--host=0.0.0.0"], "it would listen"),
        (None, ["--host=0.0.0.0", "--no-api-key"], "it would listen"),
        (None, ["--host=localhost"], "it would listen"),
        ("secret", ["--no-api-key"], "for a server without a key"),
        (None, ["--allow-host=http://llm"], "without a port"),
        (None, ["--vllm-arg=--enforce-eager"], "needs --engine vllm"),
    ],
)
def test_beyond_loopback_it_needs_a_key_or_a_flag(cli, folder, monkeypatch, key, flags, message):
    def never_bind(*_, **__):
        raise OSError(0, "it would listen")

    monkeypatch.setattr(socket, "create_server", never_bind)
    monkeypatch.delenv("FUNNEL_ROUTER_API_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("FUNNEL_ROUTER_API_KEY", key)
    with pytest.raises(InputError, match=message):
        cli("serve", folder, *flags)


@asynccontextmanager
async def listening(app):
    """Gives a function that connects. The sockets' buffers are small, so that they fill soon."""

    async def connect(sent):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        clients.append(client)
        client.sendall(sent)
        client.setblocking(False)
        await asyncio.sleep(0.05)
        return client

    clients, server = [], http_server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            async with asyncio.timeout(120):
                yield connect, server.server_state
        finally:
            for client in clients:
                client.close()
            server.should_exit = True
            await serving


def raw_request(**fields):
    body = json.dumps(BODY | {"max_tokens": 50, "n": 4, "logprobs": True, "top_logprobs": 20} | fields)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    return f"{head}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def wordy(prompter, folder, pause):
    """A server whose replies wait for `pause` seconds before their last token."""

    async def stream(request):
        for _ in range(49):
            yield Delta(ROUTE, [300], None, [Logprobs(300, -1.0, dict.fromkeys(range(300, 320), -1.0))])
        await asyncio.sleep(pause)
        yield Delta(ROUTE, [300], "length")

    server = Scripted(prompter, folder, max_requests=4)
    server.stream = stream
    return server


@pytest.mark.parametrize(
    ("sent", "sips"),
    [
        (raw_request(stream=True), 0),
        (raw_request(stream=True), 256),
        (raw_request(), 0),
        (raw_request()[:40], 0),
    ],
    ids=["stream", "slow stream", "whole reply", "headers"],
)
def test_a_client_that_stalls_is_dropped(prompter, tmp_path, monkeypatch, sent, sips):
    monkeypatch.setattr("router_core.serving.connection._TICK", 0.01)
    server = wordy(prompter, tmp_path, 600 if b"stream" in sent else 0)

    async def run():
        async with listening(server.http.app) as (connect, state):
            client = await connect(sent)
            while not state.connections:
                await asyncio.sleep(0)
            while state.connections or state.tasks:
                with suppress(OSError):
                    client.recv(sips)
                await asyncio.sleep(0.01)
            return server.http.get("/metrics").text

    metrics = asyncio.run(run())
    assert metric(metrics, "funnel_router_requests_running") == 0
    assert metric(metrics, 'funnel_router_requests_total{status="499"') == (b"stream" in sent)


def test_a_client_that_waits_for_a_slow_reply_is_not_dropped(prompter, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.serving.connection._TICK", 0.01)

    async def run():
        async with listening(wordy(prompter, tmp_path, 1).http.app) as (connect, _):
            client, received = (
                await connect(raw_request(stream=True, n=1, logprobs=False, top_logprobs=0)),
                b"",
            )
            while more := await asyncio.get_running_loop().sock_recv(client, 65536):
                received += more
            return received

    assert b"data: [DONE]" in asyncio.run(run())


def cuda_error(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_health_tells_a_dead_device_from_one_failed_step(folder):
    async def run():
        async with start_service(Bundle.open(folder), EngineOptions()) as service:
            transport = httpx.ASGITransport(create_app(service, ServerOptions(), None))
            async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
                last_block = service.engine._core.backbone.blocks[-1]
                with last_block.register_forward_hook(cuda_error):
                    once = await http.post("/v1/chat/completions", json=BODY)
                recovered = await http.get("/health")
                with last_block.register_forward_hook(cuda_error):
                    await http.post("/v1/chat/completions", json=BODY)
                    return once, recovered, await http.get("/health"), await http.get("/health")

    assert [response.status_code for response in asyncio.run(run())] == [502, 200, 503, 503]


def mocked_vllm(tokens, ending, bodies=None):
    def reply(request):
        if request.url.path == "/health":
            return httpx.Response(503 if ending == DEAD else 200)
        if bodies is not None:
            bodies.append(json.loads(request.content))
        events = [{"choices": [{"token_ids": tokens}]}, ending]
        return httpx.Response(200, text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    client = VllmClient("http://127.0.0.1")
    client._transport, client._mounts = httpx.MockTransport(reply), {}
    return client


STOP = {"choices": [{"token_ids": [], "finish_reason": "stop"}]}
DEAD = {"error": "no memory"}


def test_a_router_outside_vllm_passes_the_salt_on_and_reports_its_own_dead_device(folder):
    core, bodies = LoadedBundle(Bundle.open(folder), generates=False), []
    request = GenerationRequest(core.backbone.prompter.chat([], "Hi", []), 1, cache_salt="abc")

    async def run(thread):
        vllm = SimpleNamespace(client=mocked_vllm([5], STOP, bodies), thread=thread, adapters=None)
        engine = OutsideEngine(core, vllm, core.bundle.adapter_folders())
        assert [delta.finish async for delta in engine.stream(request)] == [None, "stop"]
        with core.backbone.blocks[0].register_forward_hook(cuda_error):
            with pytest.raises(EngineError, match="CUDA error"):
                await engine.route(request.prompt)
            dead = await engine.healthy()
        return dead, await engine.healthy()

    with ThreadPoolExecutor(1) as thread:
        assert asyncio.run(run(thread)) == (False, True)
    assert [body["cache_salt"] for body in bodies] == ["abc"]


@pytest.mark.parametrize(
    ("text", "ending", "fault"),
    [
        ('{"a": 1, "b": true}', STOP, None),
        ('{\n  "b": true,\n  "a": 1\n}', STOP, None),
        ('{"a": 7, "b": true}', STOP, (EngineRefusal, "without the `guidance`")),
        ('{"a": 1, "b": tr', STOP, (EngineRefusal, "could not be followed")),
        ('{"a": 1', {"error": "Internal server error"}, (EngineRefusal, "could not be followed")),
        ('{"a": 1', DEAD, (EngineError, "vLLM failed: no memory")),
    ],
)
def test_a_reply_of_vllm_that_breaks_its_schema_is_no_success(prompter, text, ending, fault):
    schema = {"type": "object", "properties": {"a": {"maximum": 3}, "b": {"type": "boolean"}}}
    grammar = Grammars(prompter, 100).compile(schema, Trials())
    request = GenerationRequest(prompter.chat([], "Hi", []), 100, grammar=grammar)

    async def run():
        client = mocked_vllm([*prompter.encode_text(text), prompter.end_of_turn], ending)
        return [news.finish async for news in client.complete(None, request, prompter.stops)]

    if fault:
        with pytest.raises(fault[0], match=fault[1]):
            asyncio.run(run())
    else:
        assert asyncio.run(run()) == [None, "stop"]
