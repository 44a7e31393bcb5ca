"""Model folders as people really have them."""

import json
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from tiny import backbone_of, save_model

from router_core import InputError
from router_core.backbone.states import read_states
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import load_encoder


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
