"""`funnel-router plan`, and the `paper` preset."""

import json
import shutil
from collections import Counter

import pytest
import torch
import yaml
from studies import small_config, stages_built, written
from tiny import reference_model, write_jsonl
from transformers import AutoTokenizer

from flows.config_file import load_config
from flows.study import study
from router_core import InputError
from router_core.data.sample import StudySample
from router_core.experts.batches import balance_sources
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import encode, load_encoder


def test_offline_the_paper_has_its_304_adapters_and_ours_and_marks_the_unknown(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = json.loads(cli("plan", "paper", "--format=json"))
    pooled = {
        (name, regime): 6 * 8
        for name in ("average", "attention", "funnel")
        for regime in ("all_layers", "plugin")
    }
    others = {"encoder": 8, "by_source": 7, "multi_task": 1, "multi_task_equal_compute": 1}
    assert {(row["system"], row["regime"]): row["adapters"] for row in plan["adapters"]} == {
        **pooled,
        **{(name, "all_layers"): count for name, count in others.items()},
        ("all", ""): 305,
    }
    assert plan["adapters"][-1]["steps"] == (304 + 8) * 2000
    assert [row["disk GB"] for row in plan["stages"] if row["stage"] in ("states", "all")] == [None, None]
    for name in (
        "BenchHub-Ko",
        str(tmp_path / "manuals.jsonl"),
        "Llama-3.1-8B",
        "Qwen3-Embedding-8B",
        "gemma-3-27b",
    ):
        assert sum(name in reason for reason in plan["unknown"]) == 1
    assert "│ ?" in cli("plan", "paper")
    assert not (tmp_path / "workspace").exists()


def test_a_plan_foretells_what_a_run_builds_and_its_size(cli, tiny, tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(small_config(tmp_path, tiny("llama"))))
    workspace = tmp_path / "w"

    def check(*settings):
        with monkeypatch.context() as patch:
            patch.setattr("transformers.PreTrainedModel.from_pretrained", None)
            flags = ["--workspace", workspace, "--format=json", *(f"--set={s}" for s in settings)]
            stages = json.loads(cli("plan", tmp_path / "c.yaml", *flags))["stages"][:-1]
        before = written(workspace)
        study(load_config(tmp_path / "c.yaml", settings), str(workspace))
        built = stages_built(workspace, before)
        del built["shards"]  # the plan counts a layer's states as one
        assert {row["stage"]: row["to build"] for row in stages if row["to build"]} == built
        return {row["stage"]: row for row in stages}

    stages = check("experts.rank=512", "funnel.width=256")
    for stage in ("states", "funnel", "adapter"):
        size = sum(
            path.stat().st_size
            for path in workspace.glob(f"artifacts/{stage.replace('states', 'shards')}/*/*")
        )
        assert stages[stage]["disk GB"] * 1e9 == pytest.approx(size, rel=0.1, abs=6e5)
    shutil.rmtree(workspace / "artifacts/shards")
    assert check("experts.rank=512", "funnel.width=256", "partition.k=2")["funnel"]["cached"] == 1


def test_plan_inspect_and_train_take_the_same_files_flags_and_yaml(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "faq.jsonl", [{"ask": f"Why {n**5:x}?", "say": f"So {n}."} for n in range(60)])
    (tmp_path / "c.yaml").write_text(
        "backbone: {model: other}\nsources: [{path: faq.jsonl, columns: {answer: say}}]"
    )
    flags = ["--model", tiny("llama"), "--column=faq.jsonl:question=ask", "--scorer=exact"]
    flags += ["--set=representations=average"]
    forms = [["faq.jsonl", "--column=answer=say", *flags], ["c.yaml", *flags]]

    plans = [cli("plan", *form, "--for=train", "--format=json") for form in forms]
    assert plans[0] == plans[1] == cli("plan", *forms[0], "--format=json")
    assert plans[1] != cli("plan", *forms[1], "--format=json")  # that of a study
    assert cli("inspect", *forms[0]) == cli("inspect", *forms[1])
    configs = []
    monkeypatch.setattr(
        "flows.commands.train.train_bundle", lambda config, *_: configs.append(config) or 1 / 0
    )
    for form in forms:
        with pytest.raises(ZeroDivisionError):
            cli("train", *form, "--out=bundle")
    assert configs[0].resolve().model_dump() == configs[1].resolve().model_dump()
    with pytest.raises(InputError, match="lists its own `sources`"):
        cli("plan", "c.yaml", "faq.jsonl")


def test_the_multi_task_adapter_can_draw_evenly_from_sources():
    samples = [
        StudySample("q", "a", sample_id=str(n), source="ab"[n < 2], split="train", unit="") for n in range(8)
    ]
    drawn = balance_sources(samples)
    assert Counter(sample.source for sample in drawn) == {"a": 6, "b": 6}
    assert Counter(sample.sample_id for sample in drawn)["0"] == 3


def test_an_encoder_shaped_like_qwen3_embedding_is_pooled_by_its_last_token(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "encoder")
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>", chat_template=None)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    (folder / "modules.json").write_text(
        json.dumps(
            [
                {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for n, (path, kind) in enumerate(modules)
            ]
        )
    )
    (folder / "1_Pooling").mkdir()
    pooling = {
        "word_embedding_dimension": 32,
        "pooling_mode_mean_tokens": False,
        "pooling_mode_lasttoken": True,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))

    texts, model = ["Hi", "A longer text, so that the other is padded"], reference_model(folder, causal=False)
    last = torch.stack(
        [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1] for text in texts]
    )
    found = encode(load_encoder(EncoderConfig(model=str(folder), dtype="float32")), texts, 2)
    torch.testing.assert_close(
        torch.from_numpy(found), torch.nn.functional.normalize(last), atol=1e-5, rtol=0
    )
