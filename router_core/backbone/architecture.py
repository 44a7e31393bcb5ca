"""Read a backbone's architecture from its config, without loading any weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

from router_core.backbone.blocks import Linears, adapted_layers, linear_layers
from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import hub_revision
from router_core.errors import InputError

SOFTMAX_ATTENTION = ("full_attention", "sliding_attention")
_UNSTATED_CONTEXT = 2**15  # a recurrent model has no limit


@dataclass(frozen=True)
class Architecture:
    causal: bool
    context: int
    """The maximum number of tokens in one sequence."""
    short_context: int | None
    """With `longrope`: a sequence of more tokens than this has another position encoding."""
    blocks: str
    """The module path of the list of transformer blocks, such as `model.layers`."""
    depth: int
    width: int
    linears: list[Linears]
    """Per block, the linear layers that an adapter may have."""
    layer_types: list[str]
    """Per block, its kind of attention in transformers' words."""
    obstacle: str | None
    """Why the model cannot take the packed path, if its config shows that."""
    quantized_with: str | None
    """The method, if the checkpoint is already quantised."""
    model_type: str
    model_class: str
    eos_ids: list[int]
    """The end-of-sequence tokens from the model's own config."""

    @property
    def loader(self) -> Any:
        return getattr(transformers, self.model_class)

    @property
    def targets(self) -> list[Linears]:
        return adapted_layers(self.linears)

    @property
    def windowed(self) -> list[bool]:
        return [self.causal and kind == "sliding_attention" for kind in self.layer_types]

    def lora_weights(self, rank: int, first_block: int = 0) -> int:
        """The number of weights of an adapter on the blocks from `first_block` up."""
        return rank * sum(sum(size) for own in self.targets[first_block:] for size in own.values())


def read_architecture(config: BackboneConfig) -> Architecture:
    model = skeleton(config)
    causal, text = model.can_generate(), model.config.get_text_config()
    blocks = [
        module
        for module in (model.get_decoder() if causal else model).modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == getattr(text, "num_hidden_layers", None)
    ]
    if not blocks or model.config.is_encoder_decoder:
        raise InputError(
            f"{config.model!r} ({model.config.model_type}) is not one stack of blocks. "
            "Use a causal language model, or an encoder such as XLM-R."
        )
    try:
        revision = hub_revision(config) or "main"
        eos = GenerationConfig.from_pretrained(config.model, revision=revision).eos_token_id
    except OSError:
        eos = getattr(text, "eos_token_id", None)
    everywhere = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    layer_types = list(getattr(text, "layer_types", None) or [everywhere] * len(blocks[0]))
    return Architecture(
        model_type=model.config.model_type,
        model_class=type(model).__name__,
        eos_ids=[eos] if isinstance(eos, int) else list(eos or ()),
        causal=causal,
        # RoBERTa-style encoders count positions from 2.
        context=getattr(text, "max_position_embeddings", _UNSTATED_CONTEXT) - (0 if causal else 2),
        blocks=next(name for name, module in model.named_modules() if module is blocks[0]),
        short_context=_short_context(text),
        depth=len(blocks[0]),
        width=text.hidden_size,
        linears=[*map(linear_layers, blocks[0])],
        layer_types=layer_types,
        quantized_with=(getattr(model.config, "quantization_config", None) or {}).get("quant_method"),
        obstacle=_obstacle(model, layer_types),
    )


def skeleton(config: BackboneConfig) -> Any:
    """The model without weights.

    A multimodal model stays whole, so that an adapter's modules have the names that vLLM expects.
    """
    try:
        settings = AutoConfig.from_pretrained(
            config.model, revision=hub_revision(config), trust_remote_code=False
        )
        kind = type(settings)
        # Existing adapters of Emu3 have the names of its text part.
        multimodal = settings.get_text_config() is not settings and settings.model_type != "emu3"
        with torch.device("meta"):
            if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and multimodal:
                return AutoModelForImageTextToText.from_config(settings)
            if kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_MASKED_LM_MAPPING:
                model = AutoModelForCausalLM.from_config(settings)
                flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
                if any(flags) or not flags:  # some embedding models are decoders that look both ways
                    return model
            loader = AutoModelForCausalLM if getattr(settings, "is_decoder", False) else AutoModel
            return loader.from_config(settings)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"transformers cannot build {config.model!r}: {reason}") from None


def _short_context(text: Any) -> int | None:
    rope = getattr(text, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _obstacle(model: Any, layer_types: list[str]) -> str | None:
    if others := set(layer_types) - set(SOFTMAX_ATTENTION):
        return f"it has {min(others)} blocks"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    if _short_context(model.config.get_text_config()):
        return "its position encoding depends on the longest sequence in a batch"
    return None
