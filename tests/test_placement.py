"""Every tensor is on the right device, also in a model that is split over two."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves


@pytest.fixture(scope="module")
def results(tiny, shared, tmp_path_factory):
    out, script = tmp_path_factory.mktemp("pretend"), Path(__file__).with_name("on_pretend_devices.py")
    subprocess.run([sys.executable, script, tiny("llama"), shared / "bundle", out], check=True)
    return torch.load(out / "results")


@pytest.mark.parametrize("work", ["extraction", "training", "funnel", "routing", "decoding"])
@pytest.mark.parametrize(("devices", "names"), [("one", ["pretend:0"]), ("two", ["pretend:0", "pretend:1"])])
def test_it_gives_the_same_as_on_the_cpu(results, devices, names, work):
    assert results[devices, "devices"] == names
    found, expected = results[devices, work], results["cpu", work]
    assert not isinstance(found, str), found
    for own, wanted in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert own == (wanted if isinstance(wanted, str) else pytest.approx(wanted, rel=1e-3, abs=1e-4))


def test_a_planted_mistake_is_caught(results):
    assert "WrongDevice" in results["one", "planted"]
    assert isinstance(results["cpu", "planted"], list)
