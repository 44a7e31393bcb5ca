"""The memory estimate against measured peaks, the settings that `plan` proposes, and a run's probe steps."""

import gc
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
import transformers as tf
import yaml
from studies import shared_config

from benchmarks.memory import BACKBONE_STAGES, STAGES, compare
from benchmarks.peaks import added_peak, weight_bytes
from benchmarks.random_bundle import CLUSTERS
from flows.config import TrainConfig
from flows.planning.memory_forecast import memory_forecast
from flows.train import plan_training
from router_core import Sample, footprint
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import resolve_model
from router_core.errors import InputError
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example
from router_core.footprint import ModelSizes
from router_core.pooling.config import FunnelConfig
from tasks.engine.config import ComputeConfig
from tasks.engine.workers import Workers
from tasks.stages import estimate as probing
from tasks.stages.trunk import Trunk

CPU = torch.device("cpu")
EIGHT_B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def sizes_of(model, **settings):
    return ModelSizes.of(resolve_model(BackboneConfig(model=str(model), **settings)), on_cpu=True)


@pytest.fixture(scope="module")
def eight_b(tiny, tmp_path_factory):
    """Llama-3.1-8B's config with a tiny model's tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("8b") / "model"
    shutil.copytree(tiny("llama"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tf.LlamaConfig(**EIGHT_B).save_pretrained(folder)
    return folder


@pytest.fixture
def config(tiny, eight_b, tmp_path):
    """Its rows have about 500 tokens."""
    words = " ".join(f"w{n}" for n in range(140))
    rows = [{"question": f"{n**5:x} {words}", "answer": f"{n} it is"} for n in range(100)]
    data = tmp_path / "long.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "backbone": {"model": str(eight_b)},
        "sources": [{"path": str(data)}],
        "representations": ["funnel"],
        "encoder": shared_config(tiny)["encoder"],
        "partition": {"k": [2]},
    }


@pytest.fixture
def plan(cli, config, tmp_path):
    def run(*flags, format="json"):
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        out = cli("plan", tmp_path / "c.yaml", "--workspace", tmp_path / "w", f"--format={format}", *flags)
        return json.loads(out)["memory"] if format == "json" else out

    return run


def test_the_measured_peak_counts_what_is_held_at_once():
    def work():
        for _ in range(3):
            torch.ones(1000) + torch.ones(1000)

    assert added_peak(work, CPU)[0] == pytest.approx(3 * 4000, abs=100)


@pytest.mark.parametrize(
    ("family", "dtype", "stages"),
    [
        ("llama", "float32", [*BACKBONE_STAGES, "funnel"]),
        ("qwen3", "bfloat16", ["hidden states", "trunk", "serving"]),
        ("mixtral", "float32", ["hidden states", "trunk", "answers"]),
        ("gpt_oss", "float32", ["hidden states", "trunk"]),
        ("qwen3_5", "float32", ["hidden states", "trunk", "serving"]),
    ],
)
def test_the_estimate_above_the_weights_is_near_the_measured_peak(tiny, family, dtype, stages, tmp_path):
    gc.freeze()  # each measurement collects garbage first
    limits = {"max_tokens": 160, "max_answer_tokens": 4}
    config = resolve_model(BackboneConfig(model=tiny(family), device="cpu", dtype=dtype, **limits))
    found = {name: peaks for name, *peaks in compare(config, 4, stages, tmp_path)}
    assert found.keys() == set(stages)
    for name, (measured, estimate) in found.items():
        assert estimate.weights == pytest.approx(measured.weights, rel=0.01)
        assert estimate.above == pytest.approx(measured.above, rel=0.3), name


@pytest.mark.parametrize(
    ("width", "inner", "depth", "heads", "tokens", "measured"),
    [
        (576, 1536, 30, 9, 128, [930, 633, 754, 577, 577, 562, 858]),
        (576, 1536, 30, 9, 512, [2020, 747, 1331, 588, 615, 615, 889]),
        (960, 2560, 32, 15, 128, [2127, 1608, 1815, 1517, 1517, 1485, 2016]),
        (960, 2560, 32, 15, 512, [4013, 1770, 2791, 1532, 1577, 1573, 2071]),
    ],
)
def test_the_estimate_is_near_the_recorded_peaks_of_real_models(
    width, inner, depth, heads, tokens, measured, tmp_path
):
    """The MB that `python -m benchmarks.memory` measured for SmolLM2-135M and -360M, on two rows."""
    tf.LlamaConfig(
        vocab_size=49152,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        tie_word_embeddings=True,
    ).save_pretrained(tmp_path)
    model, settings, answer = sizes_of(tmp_path, dtype="float32"), LoraSettings(batch_size=2), tokens // 8
    prompts = [[row] * (tokens - answer) for row in range(2)]
    examples = [Example(ids + [2] * answer, [*range(len(ids), tokens)]) for ids in prompts]
    rank, batch, upper = settings.rank, 4096, depth // 2
    served = {"rank": rank, "experts": len(CLUSTERS), "first_block": upper, "head_rows": 1000, "cache_mb": 0}
    above = [
        footprint.training(model, examples, settings, batch, checkpointing=False),
        footprint.training(model, examples, settings, batch, checkpointing=True),
        footprint.training(model, examples, settings, batch, checkpointing=False, first_block=upper),
        footprint.hidden_states(model, prompts, batch, rank),
        footprint.hidden_states(model, prompts, batch, rank, attention=True),
        footprint.funnel(width, FunnelConfig(), tokens - answer),
        footprint.serving(model, prompts, answer, batch, **served),
    ]
    assert above == pytest.approx([1e6 * peak - model.weights for peak in measured], rel=0.3)


@pytest.mark.long
@pytest.mark.parametrize("tokens", [128, 512])
def test_the_estimate_is_near_the_measured_peaks_of_a_real_model(tokens, tmp_path):
    gc.freeze()
    limits = {"max_tokens": tokens - tokens // 8, "max_answer_tokens": tokens // 8}
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = resolve_model(BackboneConfig(model=model, device="cpu", dtype="float32", **limits))
    found = {name: peaks for name, *peaks in compare(config, 2, STAGES, tmp_path)}
    assert found.keys() == set(STAGES)
    for name, (measured, estimate) in found.items():
        assert estimate.total == pytest.approx(measured.total, rel=0.3), name


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_nf4_weights_are_counted_as_bitsandbytes_stores_them(tiny, family):
    four_bits = tf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = tf.AutoModelForCausalLM.from_pretrained(tiny(family), quantization_config=four_bits)
    estimate = sizes_of(tiny(family), quantization="nf4").weights
    assert estimate == pytest.approx(weight_bytes(model), rel=0.003)
    assert estimate < 0.95 * sizes_of(tiny(family)).weights


@pytest.mark.parametrize(
    ("stored", "gigabytes"),
    [
        (None, 2 * 8.03),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 2 * 1.05 + 6.98 * (4 + 20 / 128) / 8),
        ({"quant_method": "fp8"}, 2 * 1.05 + 6.98),
    ],
)
def test_a_quantised_checkpoint_counts_with_its_own_bits(stored, gigabytes, tmp_path):
    """Of the 8.03 billion weights, 6.98 billion are in the blocks."""
    tf.LlamaConfig(**EIGHT_B, **({"quantization_config": stored} if stored else {})).save_pretrained(tmp_path)
    assert sizes_of(tmp_path, dtype="bfloat16").weights / 1e9 == pytest.approx(gigabytes, rel=0.02)


def test_a_proposal_fits_and_changes_results_only_if_it_must(plan):
    roomy, tight = plan("--gpu-memory=200"), plan("--gpu-memory=24")
    assert (roomy["fits"], roomy["flags"], roomy["max_requests"]) == (True, [], 64)
    assert "bfloat16, and includes 16.06 GB" in roomy["notes"][0]  # although this machine would use float32
    assert not tight["fits"]
    assert "These change no result." in " ".join(tight["notes"])
    assert 0 < tight["max_requests"] < 64

    followed = plan("--gpu-memory=24", *" ".join(tight["flags"]).split())
    assert followed["fits"]
    assert [row["peak GB"] for row in followed["stages"][:-1]] == [
        r["as proposed"] for r in tight["stages"][:-1]
    ]
    assert max(row["as proposed"] for row in tight["stages"]) <= 0.9 * 24

    small = plan("--gpu-memory=12", format="table")
    assert "--set backbone.quantization=nf4" in small
    assert "The results change with backbone.quantization." in small
    assert "GB of disk in all" in small
    smallest = plan("--gpu-memory=5")
    assert (smallest["flags"], smallest["gpus"], tight["gpus"]) == (None, 5, 1)
    assert "splits the model over 2 such GPUs" in small


def test_without_a_gpu_a_plan_shows_this_machines_peaks(plan):
    found = plan("--set=backbone.device=cpu", "--until=partition")
    assert [row["stage"] for row in found["stages"]] == ["trunk", "hidden states", "encoder", "funnel"]
    assert min(row["peak GB"] for row in found["stages"]) > 32
    assert found["fits"] is None


def test_without_the_data_the_limits_are_assumed(plan, config):
    config["sources"][0]["path"] += ".missing.jsonl"
    short, long = (plan("--gpu-memory=80", f"--set=backbone.max_tokens={n}") for n in (64, 2048))
    assert "rows that fill the token limits" in " ".join(short["notes"])
    assert short["stages"][-2]["peak GB"] + 8 < long["stages"][-2]["peak GB"]  # the cache of 32 answers


@pytest.mark.parametrize(
    "flags", [["--gpu-memory=0"], ["--gpu-memory=nan"], ["--gpu-memory=24", "--set=backbone.device=cpu"]]
)
def test_a_gpu_that_cannot_be_meant_is_refused(plan, flags):
    with pytest.raises(InputError, match="--gpu-memory"):
        plan(*flags)


def test_no_estimate_stops_a_run_on_a_gpu_that_looks_too_small(config, monkeypatch):
    config["backbone"]["dtype"], config["encoder"]["dtype"] = "bfloat16", "bfloat16"
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=4e9))
    settings = TrainConfig.parse(config)
    plan = plan_training(settings, "out", "w")
    forecast = memory_forecast(plan, settings, True, None)
    assert (forecast.gpu_gb, forecast.fits, forecast.flags) == (4, False, None)


@pytest.fixture
def probe(tiny):
    """Measures the pace of one tiny adapter."""
    rows = [Sample(f"question {n}", "answer", split="train") for n in range(6)]
    samples = SimpleNamespace(load=lambda workspace: rows, of_split=lambda workspace, split: rows)
    backbone = resolve_model(BackboneConfig(model=tiny("llama"), device="cpu", dtype="float32"))
    trunk = Trunk(samples, backbone, LoraSettings(batch_size=2), steps=10, seed=0)
    return lambda: probing.Estimator.measure([trunk], 4, None, Workers(ComputeConfig()), has_router=False)


def test_a_run_says_what_its_probe_steps_needed(probe, caplog):
    with caplog.at_level(logging.INFO, probing.__name__):
        probe()
    peak = re.search(r"Peak memory in a few trial steps: ([\d.]+) GB in this process", caplog.text)
    assert float(peak[1]) == pytest.approx(psutil.Process().memory_info().rss / 1e9, abs=0.2)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        ("shared_backbone", r"to load .* backbone\.quantization=nf4; a smaller model"),
        ("measure_pace", r"to train .* even one example .* a lower backbone\.max_tokens \(now 1024\)"),
    ],
)
def test_a_probe_that_runs_out_of_memory_names_the_remedies(probe, monkeypatch, failing, message):
    monkeypatch.setattr(probing, failing, Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(InputError, match=message):
        probe()
    monkeypatch.setattr(probing, failing, Mock(side_effect=RuntimeError("another fault")))
    with pytest.raises(RuntimeError, match="another fault"):
        probe()


def test_the_copy_for_decoding_counts_for_a_small_model_on_a_cpu(tiny):
    model = replace(sizes_of(tiny("llama"), dtype="float32"), on_cpu=True)
    assert model.decoding_copy == model.weights // 2
    assert replace(model, on_cpu=False).decoding_copy == replace(model, weights=10**10).decoding_copy == 0


MANY_SHAPES = """
import psutil, router_core, torch
def used_after(lengths):
    for tokens in lengths:
        torch.ones(tokens, 256).bfloat16() @ torch.ones(256, 256).bfloat16()
    return psutil.Process().memory_info().rss
print(-used_after(range(700, 600, -1)) + used_after(range(600, 100, -1)))
"""


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
def test_batches_of_ever_new_lengths_take_no_more_memory():
    plain = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    assert int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=plain)) < 30e6
