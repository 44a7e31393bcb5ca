"""The Funnel as a plain library."""

import subprocess
import sys

import numpy as np
import pytest
from studies import small_config
from tiny import DEMO_ROWS, REQUESTS

from flows.config import StudyConfig
from flows.study import study
from router_core import InputError, Sample, fit_funnel
from storage.artifacts import Artifact
from storage.tables import read_samples, read_vectors
from storage.workspace import Workspace


@pytest.mark.parametrize("recipe", ["distilled", "encoder_free", "paper"])
def test_it_gives_the_vectors_of_a_study_on_the_same_rows(tiny, tmp_path, recipe):
    funnel = {"recipe": recipe, "width": 8, "epochs": 2}
    config = small_config(tmp_path, tiny("llama"), funnel=funnel, encoder={"model": tiny("xlm_roberta")})
    config["backbone"] = {"model": tiny("llama"), "device": "cpu"}  # one shard, and so one shuffle
    config["sources"] = [{"path": str(REQUESTS), "limit": 60}]
    study(StudyConfig.parse(config), str(tmp_path / "w"), "partition")

    def artifacts(stage):
        space = Workspace.open(str(tmp_path / "w"))
        return [Artifact(space, stage, key) for key in space.names_in(f"artifacts/{stage}")]

    samples = read_samples(*artifacts("samples"))
    (stored,) = (found for found in artifacts("vectors") if found.manifest()["arguments"].get("funnel"))
    expected = read_vectors(stored, [sample.sample_id for sample in samples])

    def error(seed):
        encoder = tiny("xlm_roberta") if recipe == "distilled" else None
        fitted = fit_funnel(
            samples, tiny("llama"), layer=1, encoder=encoder, seed=seed, device="cpu", **funnel
        )
        return np.abs(fitted.transform(samples) - expected).max() / np.abs(expected).max()

    assert error(seed=0) < 0.01 and error(seed=1) > 0.2


def test_it_needs_neither_prefect_nor_a_workspace(tiny, tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["prefect", "duckdb", "storage", "tasks", "flows"]))
from router_core import fit_funnel, read_samples

samples = read_samples({str(REQUESTS)!r})[:40]
funnel = fit_funnel(samples, {tiny("llama")!r}, recipe="encoder_free", width=8, epochs=1)
print(funnel.layer, funnel.transform(["Will it rain?", samples[0]]).shape, funnel.transform([]).shape)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "1 (2, 8) (0, 8)\n"
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "at least 4"),
        (9, {"layer": 4}, "has 4 blocks"),
        (9, {"epoch": 1}, "Did you mean 'epochs'"),
        (9, {"recipe": "paper", "encoder": "x"}, "uses no encoder"),
    ],
)
def test_bad_input_is_named(tiny, count, options, message):
    with pytest.raises(InputError, match=message):
        fit_funnel(
            [Sample(row["question"], row["answer"]) for row in DEMO_ROWS[:count]], tiny("llama"), **options
        )
