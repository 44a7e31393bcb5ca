"""A release's bundles can be described and edited."""

import json

import pytest
from released import each

from router_core import Router

pytestmark = pytest.mark.usefixtures("unpacked")


@pytest.mark.parametrize(("version", "name"), each("bundles"))
def test_a_bundle_is_described_and_its_old_names_outlive_an_edit(release, name, cli):
    then = release.read("bundles")[name]
    described = json.loads(cli("describe", f"bundles/{name}", "--format=json"))
    assert [expert["name"] for expert in described] == then["experts"]
    first, *_, last = then["experts"]
    assert first in cli("describe", f"bundles/{name}")

    cli("edit", f"bundles/{name}", "--out=new", f"--merge={first},{last}", f"--rename={first}=both")
    router = Router.load("new", device="cpu", dtype="float32")
    assert router.experts == ["both", *then["experts"][1:-1]]
    assert router.generate("Hello", expert=last, max_new_tokens=1)[0].route.expert == "both"
    moved = [old["prompt"] for old in then["replies"] if old["route"]["expert"] in (first, last)]
    assert {route.expert for route in router.route(moved)} == {"both"}
