"""Decode faster on an x86 CPU, where a step mostly waits for the weights, from a copy that suits a kernel.

In float32, FBGEMM reads a float16 copy, which is exact for a checkpoint in 16 bits. In bfloat16, oneDNN would
otherwise lay the weights out anew at every step.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Linear, Module

Forward = Callable[[Tensor], Tensor]

MOST_TOKENS = 64  # per step. With more, reading the weights no longer matters
MOST_WEIGHTS = 10**9  # a larger model is short of memory already
_ROUNDING = 2**-24  # float16's smallest step

_copies: WeakKeyDictionary[Module, dict[Module, Forward]] = WeakKeyDictionary()


def forwards_from_copies(model: Module) -> dict[Module, Forward]:
    """For each linear layer whose output stays the same, apart from the order of its sums."""
    if model not in _copies:
        fits = sum(weight.numel() for weight in model.parameters()) <= MOST_WEIGHTS
        layers = [own for own in model.modules() if fits and type(own) is Linear and own.weight.is_cpu]
        _copies[model] = {own: forward for own in layers if (forward := _from_copy(own.weight, own.bias))}
    return _copies[model]


def _from_copy(weight: Tensor, bias: Tensor | None) -> Forward | None:
    fbgemm, onednn = torch.ops.quantized, torch.ops.mkldnn
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    if weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported():
        copy = onednn._reorder_linear_weight(weight.detach(), MOST_TOKENS // 2)
        return lambda x: onednn._linear_pointwise(x, copy, bias, "none", [], "")
    if weight.dtype == torch.float32 and all(map(_is_exact_in_half, weight.split(1024))):
        return partial(fbgemm.linear_dynamic_fp16, W_prepack=fbgemm.linear_prepack_fp16(weight, bias))
    return None


def _is_exact_in_half(rows: Tensor) -> bool:
    return bool(((rows.half() - rows).abs() <= _ROUNDING).all())
