"""`python -m benchmarks.gpu`, in its small form."""

import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu
from router_core.inference.adapter_bank import AdapterBank


def installed_with(*names):
    found, waiting = set(), [*names]
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needed = map(Requirement, requires(name) or ())
            waiting += [r.name for r in needed if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.operations
def test_it_runs_offline_with_only_torch_transformers_and_peft(monkeypatch):
    allowed = installed_with("torch", "transformers", "peft") | {"funnel-router"}
    absent = [
        module
        for module, owners in packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
        and module not in ("benchmarks", *sys.stdlib_module_names)
    ]
    assert {"prefect", "duckdb", "umap", "sklearn", "pyarrow", "bitsandbytes"} <= set(absent)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.gpu import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "--small"], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "bfloat16  decoding logits",
        "routing 256 tokens",
        "extraction",
        "trunk, per",
        "decoding, per",
    ):
        assert line in done.stdout


def test_experts_that_get_the_trunks_weights_end_it_with_an_error(monkeypatch, capsys):
    numbers = AdapterBank._numbers_of
    monkeypatch.setattr(AdapterBank, "_numbers_of", lambda *given: [min(n, 0) for n in numbers(*given)])
    monkeypatch.setattr(gpu, "_CHECKED_DTYPES", ["bfloat16"])  # its limits are the wider ones
    monkeypatch.setattr(gpu, "measure", lambda *_: None)
    with pytest.raises(SystemExit, match="WRONG"):
        gpu.main(["--small"])
    wrong = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert [line.split()[1] for line in wrong] == ["decoding"]


def test_without_a_gpu_the_full_form_names_the_small_one(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "Pass --small" in capsys.readouterr().err
