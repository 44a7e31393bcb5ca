"""Model folders as people really have them."""

import pytest
from safetensors.torch import load_file, save_file
from tiny import backbone_of, save_model

from router_core import InputError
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
