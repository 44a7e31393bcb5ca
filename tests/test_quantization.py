import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as tf
from peft import PeftModel
from safetensors.torch import load_file, save_file
from serving import chat
from studies import rows, shared_config
from test_states import SAMPLES, assert_near
from tiny import backbone_of, save_model

from flows.config import TrainConfig
from flows.train import train
from router_core import InputError, Router
from router_core.backbone.states import read_states
from router_core.experts.config import LoraSettings
from router_core.experts.training import AdapterSpec, train_adapter


def four_bit(model):
    config = tf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return tf.AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu")


ONE_STEP = AdapterSpec(SAMPLES[:2], [], LoraSettings(), first_block=0, steps=1, seed=0)


def rounded(model):
    """An ordinary model with the weights that NF4 stands for."""
    return four_bit(model).dequantize().float()


def greedy(model, tokenizer, question):
    ids = torch.tensor(
        [tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]]
    )
    output = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False, eos_token_id=[2, 4])
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """bitsandbytes needs widths that are multiples of its blocks."""
    return save_model("llama", tmp_path_factory.mktemp("wide"), width=64)


def test_nf4_trains_and_keeps_its_routes_at_any_precision(tiny, wide, tmp_path):
    config, bundle, workspace = shared_config(tiny), tmp_path / "bundle", tmp_path / "workspace"
    config["backbone"] |= {"model": wide, "quantization": "nf4"}
    config["sources"][0]["limit"] = 200
    config["experts"] |= {"total_steps": 9, "baselines": []}
    train(TrainConfig.parse(config), str(bundle), str(workspace))
    manifest = json.loads((bundle / "bundle.json").read_text())
    assert (manifest["format_version"], manifest["base"]["quantization"]) == (5, "nf4")

    tested = rows(
        workspace,
        """SELECT question, if(fallback, 'trunk', 'c' || cluster) AS expert FROM routes JOIN samples
           USING (run, sample_id) WHERE split = 'test' ORDER BY sample_id""",
    )
    questions, tokenizer, texts = (
        [row["question"] for row in tested],
        tf.AutoTokenizer.from_pretrained(wide),
        [],
    )
    for quantization, load in ((None, rounded), ("none", tf.AutoModelForCausalLM.from_pretrained)):
        replies = Router.load(bundle, quantization=quantization).generate(questions)
        assert [reply.route.expert_id for reply in replies] == [row["expert"] for row in tested]
        for question, reply in zip(questions[:3], replies, strict=False):
            model = PeftModel.from_pretrained(load(wide), bundle / "experts" / reply.route.expert_id)
            assert reply.text == greedy(model, tokenizer, question)
        texts.append([reply.text for reply in replies])
    assert texts[0] != texts[1]


def test_nf4_learns_as_a_model_with_the_rounded_weights_does(wide, tmp_path):
    plain = rounded(wide)
    small, settings, learned = backbone_of(wide, quantization="nf4"), LoraSettings(dropout=0), []
    for name, backbone in {"small": small, "plain": replace(small, model=plain)}.items():
        train_adapter(backbone, AdapterSpec(SAMPLES, [], settings, 0, steps=3, seed=0), tmp_path / name)
        weights = load_file(tmp_path / name / "adapter_model.safetensors")
        learned.append(torch.cat([weights[key].flatten() for key in sorted(weights) if "lora_B" in key]))
    assert torch.cosine_similarity(*learned, dim=0) > 0.99


@pytest.mark.parametrize("family", ["gemma3n", "mamba"])
def test_layers_whose_weights_a_model_reads_directly_are_not_quantised(tiny, family, tmp_path):
    backbone = backbone_of(tiny(family), quantization="nf4")
    assert "Linear4bit" in str(backbone.blocks)
    assert train_adapter(backbone, ONE_STEP, tmp_path).train_loss > 0


def test_a_bundle_at_full_precision_is_served_in_nf4_with_the_same_routes(shared):
    questions = [sample.question for sample in SAMPLES]
    full, small = (Router.load(shared / "bundle", quantization=q).generate(questions) for q in (None, "nf4"))
    assert [reply.route.expert_id for reply in small] == [reply.route.expert_id for reply in full]
    assert [reply.route.confidence for reply in small] == pytest.approx(
        [r.route.confidence for r in full], abs=1e-3
    )
    assert [r.logprob for r in small] != pytest.approx([r.logprob for r in full], abs=1e-3)


def test_an_already_quantised_checkpoint_loads(wide, tmp_path):
    folder = shutil.copytree(wide, tmp_path / "model")
    four_bit(wide).save_pretrained(folder)
    saved, now = backbone_of(str(folder)), backbone_of(wide, quantization="nf4")
    prompts = [now.prompter.question(SAMPLES[0])]
    assert_near(*(read_states(backbone, prompts, [2])[2][0].states for backbone in (saved, now)))
    with pytest.raises(InputError, match=r"already quantised \(bitsandbytes\)"):
        backbone_of(str(folder), quantization="nf4")


@pytest.mark.parametrize(
    ("method", "package"),
    [
        ("awq", "gptqmodel"),
        ("gptq", "gptqmodel"),
        ("compressed-tensors", "compressed-tensors"),
        ("hqq", "hqq"),
    ],
)
def test_a_checkpoint_that_needs_a_package_names_it(wide, tmp_path, method, package):
    folder = shutil.copytree(wide, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"quantization_config": {"quant_method": method, "bits": 4}})
    )
    with pytest.raises(InputError, match=f"(?i)install.*{package}|{package}.*install"):
        backbone_of(str(folder))


def test_mxfp4_experts_are_unpacked_and_trained_through(tmp_path):
    model = save_model("gpt_oss", tmp_path / "model", width=64)
    weights = load_file(path := tmp_path / "model" / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, path, {"format": "pt"})
    settings = json.loads((path := path.with_name("config.json")).read_text())
    path.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "mxfp4"}}))
    backbone = backbone_of(model)
    assert (backbone.blocks[0].mlp.experts.down_proj == 2**-5).all()  # the code 2 is 1, and 127 is no scaling
    assert train_adapter(backbone, ONE_STEP, tmp_path / "a").train_loss > 0


def test_vllm_refuses_our_quantization(cli):
    with pytest.raises(InputError, match="vLLM runs the checkpoint as it is"):
        cli("serve", "bundle", "--engine", "vllm", "--quantization", "nf4")
