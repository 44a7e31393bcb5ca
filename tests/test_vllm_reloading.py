"""Reloads on a real vLLM: `make test-vllm`."""

import os
import shutil
from pathlib import Path

import pytest
from reloads import Operator, alone, edited, made, misshapen, put, two_bundles
from serving import VLLM, served, stock_vllm

pytestmark = pytest.mark.vllm

OWN_VLLM = ["--engine=vllm", f"--vllm-executable={VLLM}", "--vllm-arg=--block-size=32"]


@pytest.fixture(scope="module")
def bundles(tiny, tmp_path_factory):
    return two_bundles(tiny("llama"), tmp_path_factory.mktemp("bundles"))


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    return made(tiny("llama"), tmp_path_factory.mktemp("wide"), 3, rank=32)


def check_refusal(server, bundle, place, reason):
    before = server.ask(0)
    put(bundle, place)
    assert reason in server.reload()
    assert server.ask(0) == before


def test_routing_inside_switches_bundles_also_in_recorded_graphs(bundles, wide, tmp_path, monkeypatch):
    (tmp_path / "sizes").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("RECORDED_BATCH_SIZES", str(tmp_path / "sizes"))
    place, graphs = put(bundles[0], tmp_path / "bundle"), "--worker-extension-cls=recorded_graphs.Extension"
    with served(place, *OWN_VLLM, "--vllm-routing=inside", f"--vllm-arg={graphs}") as client:
        server = Operator(client)
        server.check_reloads(place, bundles, requests=60, reloads=3, clients=4)
        assert list((tmp_path / "sizes").iterdir())
        check_refusal(server, wide, place, "needs a restart, because vLLM's CUDA graphs")
        misshapen(put(bundles[0], tmp_path / "misshapen"))
        check_refusal(server, tmp_path / "misshapen", place, "Routing inside vLLM cannot adapt")
        apart = edited(put(bundles[0], tmp_path / "apart"), lambda m: m["trunk"].update(shared_by=["trunk"]))
        check_refusal(server, apart, place, "needs a restart, because the experts differ")


def test_a_vllm_that_serve_starts_gets_the_new_adapters(bundles, wide, tmp_path):
    place = put(bundles[0], tmp_path / "bundle")
    with served(place, *OWN_VLLM, "--vllm-routing=outside", "--vllm-arg=--enforce-eager") as client:
        server = Operator(client)
        server.check_reloads(place, bundles, requests=60, reloads=3, clients=4)
        check_refusal(server, wide, place, "rank 32, and vLLM was started for ranks up to 8")


@pytest.mark.long
def test_an_upstream_that_holds_few_adapters_never_reads_a_replaced_folder(bundles, wide, tiny, tmp_path):
    def adapters():
        return [model["id"] for model in vllm.get("/v1/models").json()["data"] if model["parent"]]

    def completion(folder):
        vllm.post("/v1/load_lora_adapter", json={"lora_name": str(folder), "lora_path": str(folder)})
        request = {"model": str(folder), "prompt": [300, 301], "max_tokens": 6, "temperature": 0}
        return vllm.post("/v1/completions", json=request).raise_for_status().json()["choices"][0]["text"]

    place, expected = put(bundles[0], tmp_path / "bundle"), alone(bundles[1])
    with stock_vllm(tiny("llama"), tmp_path / "log") as vllm:  # it keeps 4 of a bundle's 9
        with served(place, f"--upstream={vllm.base_url}") as client:
            server = Operator(client)
            server.check_reloads(place, bundles, requests=60, reloads=3, clients=4)
            check_refusal(server, wide, place, "greater than max_lora_rank")
            assert [server.ask(number) for number in range(len(expected))] == expected
            assert len(adapters()) == 9
        assert adapters() == []

        # In the Hub's cache, which --lora-modules may name, each file is a link to a blob without a suffix.
        (linked := tmp_path / "snapshot").mkdir()
        for number, file in enumerate((place := bundles[0] / "experts/c0").iterdir()):
            (linked / file.name).symlink_to(shutil.copy(file, tmp_path / f"blob{number}"))
        assert completion(linked) == completion(place) != completion(bundles[1] / "experts/c0")
