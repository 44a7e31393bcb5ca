"""Read a backbone's architecture from its config, without loading any weights."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from router_core.backbone.config import BackboneConfig
from router_core.backbone.resolve import hub_revision
from router_core.errors import InputError


@dataclass(frozen=True)
class Architecture:
    causal: bool
    context: int
    """The maximum number of tokens in one sequence."""
    blocks: str
    """The module path of the list of transformer blocks, such as `model.layers`."""
    depth: int
    width: int
    linear_layers: dict[str, int]
    """`in_features + out_features` of each linear layer in a block, keyed by its short name."""
    model_type: str
    model_class: str
    eos_ids: list[int]
    """The end-of-sequence tokens from the model's own config."""

    @property
    def loader(self) -> Any:
        return AutoModelForCausalLM if self.causal else AutoModel


def read_architecture(config: BackboneConfig) -> Architecture:
    """Build the model without weights and inspect it. Rejects models that `packing` cannot run exactly."""
    try:
        settings = AutoConfig.from_pretrained(
            config.model, revision=hub_revision(config), trust_remote_code=False
        )
        with torch.device("meta"):
            skeleton: PreTrainedModel = AutoModel.from_config(settings)
            causal = any(getattr(module, "is_causal", False) for module in skeleton.modules())
            if causal:
                skeleton = AutoModelForCausalLM.from_config(settings)
    except (OSError, ValueError) as error:
        raise InputError(
            f"transformers cannot build {config.model!r}: {str(error).splitlines()[0]}"
        ) from None

    text = settings.get_text_config()
    other_layer_types = set(getattr(text, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    blocks = [
        module
        for module in (skeleton.get_decoder() if causal else skeleton).modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == getattr(text, "num_hidden_layers", None)
    ]
    plain = skeleton.is_backend_compatible() and not settings.is_encoder_decoder
    if other_layer_types or not blocks or not plain:
        raise InputError(
            f"{config.model!r} ({settings.model_type}) is not a plain stack of attention blocks. "
            "Use a Llama-like model, or an encoder such as XLM-R."
        )
    try:
        revision = hub_revision(config) or "main"
        eos = GenerationConfig.from_pretrained(config.model, revision=revision).eos_token_id
    except OSError:
        eos = getattr(text, "eos_token_id", None)
    return Architecture(
        model_type=settings.model_type,
        model_class=type(skeleton).__name__,
        eos_ids=[eos] if isinstance(eos, int) else list(eos or ()),
        causal=causal,
        # RoBERTa-style encoders count positions from 2.
        context=text.max_position_embeddings - (0 if causal else 2),
        blocks=next(name for name, module in skeleton.named_modules() if module is blocks[0]),
        depth=len(blocks[0]),
        width=text.hidden_size,
        linear_layers={
            name.rpartition(".")[2]: module.in_features + module.out_features
            for name, module in blocks[0][-1].named_modules()
            if isinstance(module, torch.nn.Linear)
        },
    )
