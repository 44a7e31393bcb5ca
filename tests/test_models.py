"""Model folders as people really have them."""

import json
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import backbone_of, reference_model, save_model

from router_core import InputError
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import resolve_model
from router_core.backbone.states import read_states
from router_core.bundle.folder import Bundle
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.imported import ImportedLora
from router_core.inference.adapter_bank import AdapterBank
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import load_encoder


@pytest.mark.parametrize(
    ("instructions", "stated", "asked", "expected"),
    [
        ("avx512_bf16", {"dtype": "bfloat16"}, "auto", "bfloat16"),
        ("amx_bf16", {"torch_dtype": "bfloat16"}, "auto", "bfloat16"),
        ("avx512_f", {"dtype": "bfloat16"}, "auto", "float32"),
        ("amx_bf16", {"dtype": "float16"}, "auto", "float32"),
        ("amx_bf16", {}, "auto", "float32"),
        ("amx_bf16", {"dtype": "bfloat16"}, "float32", "float32"),
    ],
)
def test_a_cpu_gets_bfloat16_where_it_is_fast_and_rounds_no_weight(
    tmp_path, monkeypatch, instructions, stated, asked, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert resolve_model(BackboneConfig(model=str(tmp_path), device="cpu", dtype=asked)).dtype == expected


def test_missing_weights_are_not_made_up(tmp_path):
    save_model("llama", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if k != "lm_head.weight"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"lacks weights, such as lm_head\.weight"):
        backbone_of(str(tmp_path))


def test_weights_that_are_only_a_pointer_are_named(tmp_path):
    save_model("xlm_roberta", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Cannot load the weights"):
        backbone_of(str(tmp_path))
    with pytest.raises(InputError, match="Cannot load the encoder"):
        load_encoder(EncoderConfig(model=str(tmp_path), dtype="float32"))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_a_folder_without_tokenizer_files_is_refused(tmp_path, family):
    save_model(family, tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="no usable tokenizer"):
        backbone_of(str(tmp_path))


def without(folder, token):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {token: None}))
    return str(folder)


def test_an_encoder_without_a_pad_token_reads_a_batch_as_it_reads_one_text(tmp_path):
    save_model("xlm_roberta", tmp_path)
    backbone = backbone_of(without(tmp_path, "pad_token"))
    prompts = [backbone.prompter.chat([], text, []) for text in ("Hi", "What is the weather in Oslo?")]
    together, alone = (read_states(backbone, batch, [1])[1][0].states for batch in (prompts, prompts[:1]))
    assert backbone.prompter.tokenizer.pad_token_id is None
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)


def test_a_model_that_cannot_end_a_reply_says_what_it_lacks(tmp_path):
    save_model("llama", tmp_path, template=None)
    with pytest.raises(InputError, match="Name one as eos_token"):
        backbone_of(without(tmp_path, "eos_token"))


def test_a_gated_model_asks_for_a_token(monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError("gated", response=Mock(headers={}))

    monkeypatch.setattr("router_core.backbone.resolve.hf_hub_download", refuse)
    with pytest.raises(InputError, match="Accept its terms on the Hub, then set HF_TOKEN"):
        backbone_of("org/model")


def test_the_output_layer_gets_contiguous_states(tiny):
    model, seen = backbone_of(tiny("llama")).model, []
    with model.lm_head.register_forward_hook(
        lambda _, inputs, output: seen.append(inputs[0].is_contiguous())
    ):
        model(input_ids=torch.ones(3, 5, dtype=torch.long), logits_to_keep=1)
    assert seen == [True]


@pytest.mark.parametrize("blocks", ["language_model.model.layers", "model.layers"])
def test_an_adapter_with_a_multimodal_models_other_names_is_imported(tiny, tmp_path, blocks):
    backbone = backbone_of(tiny("gemma3_vision"))
    with new_adapter(backbone, LoraSettings(), 2) as adapter:
        adapter.save_pretrained(tmp_path)
    expected = ImportedLora.read(str(tmp_path), backbone.architecture).pairs
    weights = load_file(tmp_path / "adapter_model.safetensors")
    renamed = {name.replace(backbone.architecture.blocks, blocks): weight for name, weight in weights.items()}
    eye = {"base_model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(16, 8)}
    assert renamed.keys() != weights.keys()
    save_file(renamed | eye, tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(ImportedLora.read(str(tmp_path), backbone.architecture).pairs, expected)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_moe", "phi3"])
def test_an_imported_adapter_of_any_family_gives_the_same_logits(tiny, tmp_path, family):
    architecture, ids = backbone_of(tiny(family)).architecture, torch.arange(5, 20)[None]
    paths = sorted({path for linears in architecture.linears for path in linears})
    config = LoraConfig(r=4, target_modules=paths[::2], init_lora_weights=False, use_rslora=True)
    given = get_peft_model(reference_model(tiny(family)), config)
    given.save_pretrained(tmp_path / "given")
    ImportedLora.read(str(tmp_path / "given"), architecture).save(tmp_path, tiny(family))
    imported = PeftModel.from_pretrained(reference_model(tiny(family)), tmp_path)
    torch.testing.assert_close(
        imported(input_ids=ids).logits, given(input_ids=ids).logits, atol=1e-3, rtol=1e-3
    )


def test_an_adapter_module_that_matches_nothing_is_an_error(shared, tiny):
    bank = AdapterBank(Bundle.open(shared / "bundle"), torch.device("cpu"), "trunk", blocks=2)
    with pytest.raises(InputError, match="a module that the model lacks"):
        bank.attach(reference_model(tiny("phi3")))
