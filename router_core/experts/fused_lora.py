"""A faster forward and backward pass for PEFT's LoRA layers while they train. The weights stay PEFT's own.

It computes in the model's dtype from float32 master weights, as autocast would. It also keeps less for the
backward pass: PEFT keeps a float32 copy of each layer's input, and this keeps only the input itself.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Linear

from router_core.experts.replacing import replaced_forwards


@contextmanager
def fused_lora(model: torch.nn.Module) -> Iterator[None]:
    """Layers that are not plain LoRA, such as DoRA, keep PEFT's code."""
    layers: list[Any] = [module for module in model.modules() if _is_plain(module)]
    with replaced_forwards({layer: partial(_forward, layer, *layer.lora_A) for layer in layers}):
        yield


def _is_plain(layer: Any) -> bool:
    return (
        isinstance(layer, LoraLayer)
        and type(layer).__name__ in ("Linear", "Linear4bit")
        and len(layer.lora_A) == 1
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def _forward(layer: Any, name: str, x: Tensor) -> Tensor:
    base, rows = layer.base_layer, x.reshape(-1, x.shape[-1])
    dropout = getattr(layer.lora_dropout[name], "p", 0.0) if layer.training else 0.0
    dropped = draw_dropped(rows.numel(), dropout, x.device) if dropout else None
    lora = rows, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name] / (1 - dropout)
    if type(base) is Linear and type(base.weight) is torch.nn.Parameter and base.weight.dtype == x.dtype:
        return _Lora.apply(*lora, dropped, base.weight, base.bias).unflatten(0, x.shape[:-1])
    result = base(x)  # such as a quantised layer
    return result + _Lora.apply(*lora, dropped, None, None).view_as(result).to(result.dtype)


def draw_dropped(size: int, share: float, device: torch.device) -> Tensor:
    """Choose each of `size` elements independently with probability `share`. Returns indices or a mask.

    A CPU draws random numbers slowly. So it draws only the gaps between chosen elements, which are geometric.
    """
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.bool, device=device).bernoulli_(share)
    expected, parts, last = size * share, [], -1
    while last < size:
        uniform = torch.rand(int(expected + 4 * math.sqrt(expected)) + 1)
        gaps = uniform.log_().div_(math.log1p(-share)).clamp_(max=2 * size).long().add_(1)
        gaps[0] += last
        parts.append(gaps.cumsum_(0))
        last = int(gaps[-1])
    places = torch.cat(parts)
    return places[: int(torch.searchsorted(places, size))]


def _zero(values: Tensor, dropped: Tensor | None) -> Tensor:
    """In place."""
    if dropped is not None and dropped.dtype == torch.bool:
        values.view(-1).masked_fill_(dropped, 0)
    elif dropped is not None:
        values.view(-1).scatter_(0, dropped, 0)
    return values


def _after_dropout(x: Tensor, dropped: Tensor | None) -> Tensor:
    return x if dropped is None else _zero(x.clone(memory_format=torch.contiguous_format), dropped)


class _Lora(torch.autograd.Function):
    """scale * B A dropout(x) for x [tokens, inputs], plus the frozen layer's output if `weight` is given."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        scale: float,
        dropped: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        low = (_after_dropout(x, dropped) @ a.to(x.dtype).T).mul_(scale)  # [tokens, rank]
        ctx.save_for_backward(x, a, b, low, dropped, weight)
        ctx.scale = scale
        if weight is None:
            return low @ b.to(x.dtype).T
        return torch.nn.functional.linear(x, weight, bias).addmm_(low, b.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, low, dropped, weight = ctx.saved_tensors
        of_output, of_x = gradients[0].contiguous(), None
        of_low = (of_output @ b.to(x.dtype)).mul_(ctx.scale)
        if ctx.needs_input_grad[0]:
            of_x = _zero(of_low @ a.to(x.dtype), dropped)
            if weight is not None:
                of_x.addmm_(of_output, weight)
        return of_x, of_low.T @ _after_dropout(x, dropped), of_output.T @ low, None, None, None, None
