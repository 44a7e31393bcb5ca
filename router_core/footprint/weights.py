"""The bytes of a model's weights once it is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from router_core.backbone.blocks import ROUTED

# Per 64 weights there is a scale of 8 bits, and per 256 scales a float32.
_NF4_BITS = 4 + 8 / 64 + 32 / (64 * 256)
_FIXED_BITS = {"fp8": 8.0, "fbgemm_fp8": 8.0, "eetq": 8.0}
_GROUP_BITS = 0.25  # a group of 128 weights has a scale and a zero point


def stored_quantization(model: Any) -> Mapping[str, Any]:
    """How the checkpoint itself is quantised. Empty if it is not."""
    configs = model.config, model.config.get_text_config()
    found: Any = next(filter(None, (getattr(own, "quantization_config", None) for own in configs)), {})
    return found if isinstance(found, Mapping) else found.to_dict()


def weight_bytes(model: Any, blocks: torch.nn.Module, number: int, nf4: bool) -> int:
    """`number` is the size of the model's dtype. Embeddings, norms and the head always have that dtype."""
    stored = stored_quantization(model)
    method = stored.get("quant_method", "bitsandbytes")
    if method == "mxfp4":  # it is unpacked when it is loaded
        stored = {}
    bits = _bits(stored) if stored else _NF4_BITS if nf4 else None
    linear = {id(own.weight) for own in blocks.modules() if isinstance(own, torch.nn.Linear | Conv1D)}
    routed = {id(own) for name, own in blocks.named_parameters() if ROUTED.search(name) and own.ndim == 3}
    # bitsandbytes replaces only linear layers, and a mixture's fused weights are not in one.
    quantized = linear if method == "bitsandbytes" else linear | routed
    return round(
        sum(
            weight.numel() * (bits / 8 if bits and id(weight) in quantized else number)
            for weight in model.parameters()
        )
    )


def _bits(stored: Mapping[str, Any]) -> float:
    """Per quantised weight. An unknown method counts as 4 bits, so that it never stops a run that fits."""
    method = stored.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        if stored.get("load_in_8bit"):
            return 8
        return _NF4_BITS if stored.get("bnb_4bit_use_double_quant") else 4 + 32 / 64
    groups = (group.get("weights") or {} for group in (stored.get("config_groups") or {}).values())
    stated = stored.get("bits") or min((own["num_bits"] for own in groups if "num_bits" in own), default=4)
    return _FIXED_BITS.get(method, stated + _GROUP_BITS)
