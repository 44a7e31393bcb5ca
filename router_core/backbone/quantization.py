"""Load a model's weights in 4 bits, or a checkpoint that is already quantised, and tell their size."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import BitsAndBytesConfig, Mxfp4Config

from router_core.backbone.architecture import Architecture, read_architecture, skeleton
from router_core.backbone.blocks import ROUTED
from router_core.backbone.config import BackboneConfig
from router_core.errors import InputError, require

_NF4_BITS = 4.127  # with its scales
# By a checkpoint's `quant_method`: the module that runs it, and its name for pip.
_PACKAGES = {
    "bitsandbytes": ("bitsandbytes", "'funnel-router[quantization]'"),
    "awq": ("gptqmodel", "gptqmodel"),
    "gptq": ("gptqmodel", "gptqmodel optimum"),
    "compressed-tensors": ("compressed_tensors", "compressed-tensors"),
}


def check_quantization(config: BackboneConfig, architecture: Architecture) -> None:
    """Whether this machine can load the model as `config` asks."""
    method = architecture.quantized_with
    if config.quantization != "none":
        if method:
            raise InputError(f"{config.model!r} is already quantised ({method}). Set quantization to none.")
        require("quantization", f"Quantising to {config.quantization}", "bitsandbytes")
    module, package = _PACKAGES.get(method or "", (None, None))
    if module and not find_spec(module):
        raise InputError(
            f"{config.model!r} is quantised with {method}. To load it, run: pip install {package}"
        )


def loading_options(config: BackboneConfig, architecture: Architecture) -> dict[str, Any]:
    """For `from_pretrained`."""
    if architecture.quantized_with == "mxfp4":  # its kernels have no backward pass
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if config.quantization == "none":
        return {}
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=config.quantization,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=config.dtype,
        llm_int8_skip_modules=_left_whole(config, architecture),
    )
    return {"quantization_config": four_bits}


def _left_whole(config: BackboneConfig, architecture: Architecture) -> list[str]:
    """The linear layers that no adapter may have. A model's code often reads their weights directly."""
    adaptable = {
        f"{architecture.blocks}.{n}.{path}" for n, own in enumerate(architecture.linears) for path in own
    }
    linears = (name for name, part in skeleton(config).named_modules() if isinstance(part, torch.nn.Linear))
    return [name for name in linears if name not in adaptable and not ROUTED.search(name)]


def keep_trainable(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks its weights on first use, for a kernel that has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def weight_bytes(config: BackboneConfig) -> int:
    """Only the blocks' matrices are ever quantised. bitsandbytes leaves out a mixture's fused ones."""
    model, number = skeleton(config), getattr(torch, config.dtype).itemsize
    blocks, nf4 = model.get_submodule(read_architecture(config).blocks), config.quantization == "nf4"
    stored = getattr(model.config, "quantization_config", None) or {}
    method = stored.get("quant_method", "bitsandbytes" if nf4 else None)
    total = number * sum(weight.numel() for weight in model.parameters())
    if method in (None, "mxfp4"):  # which is unpacked when it is loaded
        return total
    if method == "bitsandbytes":
        matrices = [own.weight for own in blocks.modules() if isinstance(own, torch.nn.Linear | Conv1D)]
    else:
        matrices = [weight for weight in blocks.parameters() if weight.ndim > 1]
    quantized = sum(weight.numel() for weight in matrices)
    return total - round(quantized * (number - _bits(stored) / 8))


def _bits(stored: dict[str, Any]) -> float:
    """Per quantised weight, with the scales of its group. A method that states none counts as 4 bits."""
    if not stored:
        return _NF4_BITS
    if stored.get("load_in_8bit") or stored.get("quant_method") in ("fp8", "fbgemm_fp8", "eetq"):
        return 8
    groups = (group.get("weights") or {} for group in (stored.get("config_groups") or {}).values())
    return (stored.get("bits") or max((own.get("num_bits", 4) for own in groups), default=4)) + 0.25
