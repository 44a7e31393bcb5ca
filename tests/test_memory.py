"""The memory estimate against measured peaks, and the settings that `plan` and `train` derive from it."""

import gc
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
import yaml
from studies import shared_config

from benchmarks.memory import BACKBONE_STAGES, compare
from benchmarks.peaks import added_peak, weight_bytes
from flows.config import TrainConfig
from flows.planning import fitting
from flows.planning.plan import plan_study, plan_without_clusters
from flows.train import plan_training
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import resolve_model
from router_core.errors import InputError
from router_core.footprint.sizes import ModelSizes
from storage.workspace import Workspace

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
def test_the_estimate_above_the_weights_is_within_a_quarter(tiny, family, dtype, stages, tmp_path):
    gc.freeze()  # each measurement collects garbage first
    limits = {"max_tokens": 160, "max_answer_tokens": 4}
    config = resolve_model(BackboneConfig(model=tiny(family), device="cpu", dtype=dtype, **limits))
    found = {name: peaks for name, *peaks in compare(config, 4, stages, tmp_path)}
    assert found.keys() == set(stages)
    for name, (measured, estimate) in found.items():
        assert estimate.weights == pytest.approx(measured.weights, rel=0.01)
        assert estimate.above == pytest.approx(measured.above, rel=0.25), name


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
    assert plan("--gpu-memory=5")["flags"] is None


def test_rows_are_cut_only_when_nothing_else_is_left(config, tiny):
    config["backbone"] = {"model": tiny("llama"), "dtype": "bfloat16", "max_cut_rows": 1}
    config["representations"], config["tagger"] = ["attention"], {"enabled": False}
    run = plan_training(TrainConfig.parse(config), "out", "w")
    estimate = run.memory()
    one_row = estimate.peak("hidden states", fitting.changed(run.config, {"backbone.batch_tokens": 128}))
    proposal = fitting.propose(estimate, run.config, one_row)
    assert proposal.changes["backbone.max_tokens"] < run.config.backbone.max_tokens
    assert "backbone.max_tokens" not in fitting.propose(estimate, run.config, 2 * one_row).changes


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


def test_train_stops_only_if_no_fallback_can_fit(config, monkeypatch, caplog, tmp_path):
    config["backbone"]["dtype"] = "bfloat16"
    settings = TrainConfig.parse(config)

    def start(gigabytes, settings=settings):
        card = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(fitting, "choose_device", lambda _: torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            plan_training(settings, "out", "w")
        return " ".join(r.getMessage() for r in caplog.records if r.name == fitting.__name__)

    monkeypatch.setattr(logging.getLogger("flows"), "propagate", True)
    assert start(200) == ""
    assert "--set backbone.batch_tokens=" in start(20)
    with pytest.raises(InputError, match=r"even for one row.* 16 GB\. To fit, pass .*quantization=nf4"):
        start(16)
    Workspace.create(str(tmp_path / "used"))
    (tmp_path / "used/artifacts/adapter").mkdir(parents=True)
    plan_study(settings, None, str(tmp_path / "used"))  # it may hold all that does not fit
    plan_without_clusters(settings)  # `adopt` trains no adapter, and is not checked
    with pytest.raises(InputError, match="'trunk'"):
        start(18, fitting.changed(settings, {"experts.gradient_checkpointing": False}))
