"""A release's bundles route and answer as they did, and its request log is training data."""

import json
from dataclasses import asdict

import pytest
from released import assert_route, cases, every, load, replies_of
from serving import chat, served

from router_core import read_samples


@cases(every("bundles"))
def test_a_bundle_gives_its_routes_and_replies(release, name):
    then, router = release.read("bundles")[name], load(f"bundles/{name}")
    assert router.experts == then["experts"]
    routes = router.route([old["prompt"] for old in then["replies"]])
    for old, route, reply in zip(then["replies"], routes, replies_of(router, then), strict=True):
        assert_route(asdict(route), old["route"])
        assert_route(reply["route"], old["route"])
        assert (reply["text"], reply["finish_reason"]) == (old["text"], old["finish_reason"])


@cases(["b3899e9/trained", "b3899e9/encoder", "b3899e9/extended"])
def test_a_bundle_from_before_chats_keeps_a_follow_up_with_its_opening(release, name):
    openings = release.read("bundles")[name]["replies"]
    follow_up = [{"role": "assistant", "content": "Done."}, *chat("?")]
    routes = load(f"bundles/{name}").route([[*chat(old["prompt"]), *follow_up] for old in openings])
    assert [route.expert for route in routes] == [old["route"]["expert"] for old in openings]


@cases(["c21e83a/edited"])
def test_the_names_from_before_an_edit_still_lead_to_an_expert(release, name):
    first, second, third, fourth, *_ = release.read("bundles")["extended"]["experts"]
    router = load(f"bundles/{name}")
    for old, now in {first: "billing", third: second, "c2": second, fourth: "general"}.items():
        (reply,) = router.generate("Hello", expert=old, max_new_tokens=1)
        assert (reply.route.expert, reply.route.fallback) == (now, old == fourth)


def test_the_route_command_takes_a_moved_bundle_and_model(release, cli, tmp_path):
    then = [old for old in release.read("bundles")["trained"]["replies"] if isinstance(old["prompt"], str)]
    bundle = (tmp_path / "bundles/trained").rename(tmp_path / "moved")
    model = (tmp_path / "models/llama").rename(tmp_path / "copy")
    printed = cli("route", bundle, *(old["prompt"] for old in then), "--model", model, "--device", "cpu")
    for line, old in zip(printed.splitlines(), then, strict=True):
        assert_route(json.loads(line), {"prompt": old["prompt"], **old["route"]})


@pytest.mark.long
@cases(["b3899e9/extended", "c21e83a/edited"])
def test_the_server_gives_a_bundles_routes_and_replies(release, name):
    then = release.read("bundles")[name]
    with served(f"bundles/{name}", "--device", "cpu") as client:
        assert {"auto", "base", *then["experts"]} == {model.id for model in client.models.list()}
        for old in then["replies"]:
            messages = chat(old["prompt"]) if isinstance(old["prompt"], str) else old["prompt"]
            reply = client.chat.completions.create(
                model="auto", messages=messages, max_tokens=then["max_new_tokens"]
            )
            assert_route(reply.route, old["route"])
            assert (reply.model, reply.choices[0].message.content) == (old["route"]["expert"], old["text"])


@cases(every("bundles"), quick=["b3899e9/extended", "c21e83a/edited"])
def test_a_bundle_is_described(release, name, cli):
    experts = release.read("bundles")[name]["experts"]
    described = json.loads(cli("describe", f"bundles/{name}", "--format=json"))
    assert [expert["name"] for expert in described] == experts
    assert experts[0] in cli("describe", f"bundles/{name}")


@pytest.mark.parametrize("commit", ["c21e83a"])
def test_a_request_log_reads_as_training_data(release):
    for sample, old in zip(read_samples("data/requests.jsonl"), release.read("requests"), strict=True):
        assert {field: getattr(sample, field) for field in old} == old
