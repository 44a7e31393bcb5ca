"""SIGHUP replaces the bundle of a running server."""

import asyncio
import json
import logging
import os
import shutil
import weakref
from contextlib import aclosing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from reloads import CHATS, Operator, alone, edited, made, misshapen, put, two_bundles, until
from serving import served

from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_engine
from router_core.inference.request import GenerationRequest
from router_core.loggers import _AboveBars
from router_core.serving.config import ServerOptions
from router_core.serving.metrics import Metrics
from router_core.serving.served import Reloader


@pytest.fixture(scope="module")
def bundles(tiny, tmp_path_factory):
    return two_bundles(tiny("llama"), tmp_path_factory.mktemp("bundles"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def running(bundles, home):
    (home / "current").symlink_to(put(bundles[0], home / "bundle"))
    with served(home / "current", "--log-requests", home / "requests.jsonl") as client:
        yield Operator(client)


@pytest.fixture
def server(running, bundles, home):
    """It serves the first bundle, through the link `current`."""
    point(home, put(bundles[0], home / "bundle"))
    running.reload()
    return running


def point(home, folder):
    (home / "current").unlink()
    (home / "current").symlink_to(folder)


@pytest.mark.parametrize(("requests", "times"), [(150, 2), pytest.param(2000, 10, marks=pytest.mark.long)])
def test_requests_across_reloads_each_come_wholly_from_one_bundle(server, bundles, home, requests, times):
    names = [
        "requests_total",
        'requests_total{status="200"',
        "routes_total",
        'request_seconds_count{api="chat"',
        "first_token_seconds_count",
        "route_confidence_count",
    ]
    before = [*map(server.metric, names)]
    reloads = server.metric('reloads_total{result="loaded"')
    sent = server.check_reloads(home / "bundle", bundles, requests, times)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [sent] * len(names)
    assert server.metric('reloads_total{result="loaded"') == reloads + times

    until(lambda: server.metric('logged_requests_total{result="written"') == server.metric("requests_total"))
    rows = [*map(json.loads, (home / "requests.jsonl").read_bytes().splitlines())][-sent:]
    logged = {
        (row["metadata"]["system_fingerprint"], row["metadata"]["expert"], row["completion"][0]["content"])
        for row in rows
    }
    assert len(rows) == sent and logged == {*alone(bundles[0]), *alone(bundles[1])}


def test_a_link_can_be_pointed_elsewhere_and_the_models_and_metrics_follow(server, bundles, home):
    def shown():
        families = {
            f.name: f.samples for f in text_string_to_metric_families(server.http.get("/metrics").text)
        }
        (info,) = families["funnel_router_bundle_info"]
        return info.labels["fingerprint"], server.http.get("/v1/models").json()["data"][1]["id"]

    fingerprint, expert, _ = server.ask(0)
    assert shown() == (fingerprint, "मौसम-trunk")
    assert server.http.get(f"/v1/models/{expert}").json()["id"] == expert
    confidences = server.metric(f'route_confidence_count{{expert="{expert}"')
    body = {"model": expert, "messages": CHATS[0], "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body).json()["model"] == expert
    assert server.metric(f'routes_total{{expert="{expert}",reason="forced"') == 1
    assert server.metric(f'route_confidence_count{{expert="{expert}"') == confidences > 0
    assert f'routes_total{{expert="{expert}",reason="fallback"}} 0.0' in server.http.get("/metrics").text

    assert "has not changed" in server.reload()
    point(home, bundles[1])
    assert "Reloaded" in server.reload()
    assert server.ask(0) == alone(bundles[1])[0]
    assert shown() == (Bundle.open(bundles[1]).fingerprint, Bundle.open(bundles[1]).names["trunk"])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (shutil.rmtree, "no bundle at"),
        (lambda folder: (folder / "head.safetensors").write_bytes(b"x"), "does not match its recorded hash"),
        (lambda folder: edited(folder, lambda m: m["prompting"].update(template="{% if")), "template"),
        (lambda folder: edited(folder, lambda m: m["base"].update(quantization="nf4")), "needs a restart"),
        (misshapen, "The model failed"),
    ],
)
def test_a_broken_bundle_leaves_the_old_one_in_service(server, bundles, home, damage, reason):
    before, failures = server.ask(0), server.metric('reloads_total{result="failed"')
    damage(put(bundles[1], home / "bundle"))
    said = server.reload()
    assert f"The reload failed, so {before[0]} is still served" in said and reason in said
    assert server.ask(0) == before
    assert server.metric('reloads_total{result="failed"') == failures + 1
    until(lambda: server.metric("bundles_loaded") == 1)


def test_another_base_model_is_refused_and_a_copy_of_the_same_is_not(server, bundles, home, tiny, tmp_path):
    point(home, made(tiny("qwen3"), tmp_path, 3))
    assert "The new bundle needs a restart, because it has another base model" in server.reload()
    moved = edited(
        put(bundles[1], tmp_path / "moved"), lambda m: m["base"].update(model="/on/another/machine")
    )
    point(home, moved)
    assert "Reloaded" in server.reload()
    assert server.ask(0)[1:] == alone(bundles[1])[0][1:]


def test_a_running_request_keeps_its_bundle_which_shares_the_model_and_is_then_freed(bundles, tmp_path):
    place = put(bundles[0], tmp_path / "bundle")

    async def reply(service):
        request = GenerationRequest(service.prompter.chat([], "Will it rain?", []), 4)
        return [delta async for delta in service.engine.stream(request)]

    async def run():
        first, asked = Bundle.open(place), asyncio.Event()
        async with (
            start_engine(first, EngineOptions()) as make_service,
            aclosing(Reloader(make_service, ServerOptions(), Metrics())) as reloader,
            asyncio.timeout(120),
        ):
            await reloader.start(first)
            reloader.reload_when(asked, lambda: Bundle.open(place))
            old = reloader.current
            before, core = await reply(old.service), old.service.engine._core
            model, parts = core.backbone.model, [*map(weakref.ref, [core.decoder._bank, core._cache, old])]
            with old.in_use():
                put(bundles[1], place)
                asked.set()
                while reloader.current is old:
                    await asyncio.sleep(0.01)
                assert await reply(reloader.current.service) != before == await reply(old.service)
            assert reloader.current.service.engine._core.backbone.model is model
            del old, core
            while any(part() for part in parts):
                await asyncio.sleep(0.01)

    asyncio.run(run())


def test_a_closed_terminal_does_not_break_logging(monkeypatch):
    near, far = os.openpty()
    os.close(near)
    with os.fdopen(far, "wb", buffering=0) as terminal:
        monkeypatch.setattr("tqdm.tqdm.write", lambda text, file: terminal.write(text.encode()))
        _AboveBars().handle(logging.makeLogRecord({"msg": "Reloaded", "levelno": logging.INFO}))
        with pytest.raises(OSError):
            terminal.write(b"x")
