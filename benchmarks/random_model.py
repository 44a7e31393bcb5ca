"""A Llama with random weights that are made on the device, so that nothing is downloaded or stored."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.resolve import choose_device


@dataclass(frozen=True)
class LlamaShape:
    """The defaults are those of Llama-3.1-8B."""

    depth: int = 32
    width: int = 4096
    mlp_width: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128_256

    def save(self, folder: Path) -> str:
        """Write a model's folder without weights. Its tokenizer has one token per byte."""
        tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
        ).save_pretrained(folder)
        LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.depth,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            max_position_embeddings=8192,
            # Llama's own 0.02 at its width. Attention is then far from uniform, so a wrong mask shows.
            initializer_range=1.28 / self.width**0.5,
            bos_token_id=0,
            eos_token_id=1,
        ).save_pretrained(folder)
        return str(folder)


def stock_model(config: BackboneConfig, attention: str = "sdpa") -> Any:
    """Each call gives the same weights. They are drawn in bfloat16, so both dtypes hold them exactly."""
    gc.collect()  # an earlier model's hooks keep it in a reference cycle
    torch.manual_seed(0)
    with choose_device(config.device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(config.model), dtype=torch.bfloat16, attn_implementation=attention
        )
    return (model.float() if config.dtype == "float32" else model).eval()


def random_backbone(config: BackboneConfig) -> Backbone:
    """As `load_backbone` prepares and checks it. Only the reading of the weights is replaced."""
    loaded: tuple[Any, dict[str, list[str]]] = stock_model(config), {"missing_keys": []}
    with patch.object(LlamaForCausalLM, "from_pretrained", lambda *_, **__: loaded):
        return load_backbone(config)
