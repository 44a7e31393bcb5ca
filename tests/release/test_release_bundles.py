"""A release's bundles route and answer as they did."""

import json
from dataclasses import asdict

import pytest
from released import ask_server, each, execute, weights, with_setting
from serving import chat, served

from router_core import Router

pytestmark = pytest.mark.usefixtures("unpacked")


def load(bundle):
    return Router.load(bundle, device="cpu", dtype="float32")


def assert_route(now, then):
    assert {name: now[name] for name in then} == pytest.approx(then, abs=2e-3)


@pytest.mark.parametrize(("version", "name"), each("bundles"))
def test_a_bundle_gives_its_routes_and_replies(release, name):
    then, router = release.read("bundles")[name], load(f"bundles/{name}")
    prompts = [reply["prompt"] for reply in then["replies"]]
    replies = router.generate(prompts, max_new_tokens=then["max_new_tokens"])
    assert router.experts == then["experts"]
    for old, route, reply in zip(then["replies"], router.route(prompts), replies, strict=True):
        assert_route(asdict(route), old["route"])
        assert_route(asdict(reply.route), old["route"])
        assert (reply.text, reply.finish_reason) == (old["text"], old["finish_reason"])


@pytest.mark.parametrize(("version", "name"), each("bundles"))
def test_a_follow_up_keeps_its_openings_expert(release, name):
    then, router = release.read("bundles")[name], load(f"bundles/{name}")
    openings = [reply for reply in then["replies"] if isinstance(reply["prompt"], str)]
    follow_up = [{"role": "assistant", "content": "Done."}, *chat("?")]
    routes = router.route([[*chat(opening["prompt"]), *follow_up] for opening in openings])
    assert [route.expert for route in routes] == [opening["route"]["expert"] for opening in openings]


def test_the_route_command_takes_a_moved_bundle_and_model(release, cli, tmp_path):
    then = release.read("bundles")["trained"]["replies"]
    bundle = (tmp_path / "bundles/trained").rename(tmp_path / "moved")
    model = (tmp_path / "models/llama").rename(tmp_path / "copy")
    printed = cli("route", bundle, *(old["prompt"] for old in then), "--model", model, "--device", "cpu")
    for line, old in zip(printed.splitlines(), then, strict=True):
        assert_route(json.loads(line), {"prompt": old["prompt"], **old["route"]})


def test_the_server_keeps_its_routes_fields_and_metrics_and_a_bundles_replies(release):
    http = release.read("surface")["http"]
    then = release.read("bundles")[http["bundle"]]
    with served(f"bundles/{http['bundle']}", "--device", "cpu") as client:
        for request in http["requests"]:
            status, found = ask_server(client, request)
            assert (status, set(request["reply"]) - found) == (request["status"], set()), request
        assert {"auto", "base", *then["experts"]} <= {model.id for model in client.models.list()}
        for old in then["replies"]:
            messages = [{"role": "user", "content": old["prompt"]}]
            reply = client.chat.completions.create(
                model="auto", messages=messages, max_tokens=then["max_new_tokens"]
            )
            assert_route(reply.route, old["route"])
            assert (reply.model, reply.choices[0].message.content) == (old["route"]["expert"], old["text"])


@pytest.mark.parametrize("name", ["adopted", "extended"])
def test_a_bundle_takes_a_new_expert(release, name, prefect_api, unasked_url, tmp_path):
    (tmp_path / "workspace").rename(tmp_path / "lost")  # the bundle is enough
    run, then = release.read("runs")["extended"], release.read("bundles")[name]
    run["config"] = with_setting(run["config"], "sources", [{"path": "data/codes.jsonl"}])
    added = execute(run, unasked_url, bundle=f"bundles/{name}", out="more", name="codes")

    assert [f for f in release.read("surface")["python"]["fields"]["Addition"] if not hasattr(added, f)] == []
    router = load("more")
    assert (added.expert, router.experts) == ("codes", [*then["experts"], "codes"])
    assert "codes" in {route.expert for route in router.route([f"SPELL ZQX-{i}-KJW" for i in range(30)])}
    changed = {file for (file, _), _ in weights(f"bundles/{name}").items() - weights("more").items()}
    assert changed <= {"reference.safetensors", "gates.safetensors"}
    replies = router.generate(
        [old["prompt"] for old in then["replies"]], max_new_tokens=then["max_new_tokens"]
    )
    stayed = [pair for pair in zip(replies, then["replies"], strict=True) if pair[0].route.expert != "codes"]
    assert len(stayed) > len(replies) / 2
    for reply, old in stayed:
        assert (reply.route.expert, reply.text) == (old["route"]["expert"], old["text"])
