"""Decode faster in float32 on an x86 CPU, where a step mostly waits for the weights to be read.

A checkpoint in 16 bits loses nothing in float16. FBGEMM keeps such a copy, and still computes in float32.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Linear, Module

Forwards = dict[Module, Callable[[Tensor], Tensor]]

MOST_TOKENS = 64  # per step. With more, reading the weights no longer matters
_MOST_WEIGHTS = 10**9  # a larger model is short of memory already
_ROUNDING = 2**-24  # float16's smallest step

_copies: WeakKeyDictionary[Module, Forwards] = WeakKeyDictionary()


def half_weight_forwards(model: Module) -> Forwards:
    """For each linear layer whose output stays the same, apart from the order of its sums."""
    if model not in _copies:
        fits = sum(weight.numel() for weight in model.parameters()) <= _MOST_WEIGHTS
        has_kernel = "fbgemm" in torch.backends.quantized.supported_engines
        layers = [own for own in model.modules() if fits and has_kernel and _is_exact_in_half(own)]
        pack, run = torch.ops.quantized.linear_prepack_fp16, torch.ops.quantized.linear_dynamic_fp16
        _copies[model] = {own: partial(run, W_prepack=pack(own.weight, own.bias)) for own in layers}
    return _copies[model]


def _is_exact_in_half(layer: Module) -> bool:
    if not (type(layer) is Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32):
        return False
    return all(((rows.half() - rows).abs() <= _ROUNDING).all() for rows in layer.weight.split(1024))
