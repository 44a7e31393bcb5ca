"""A faster forward and backward pass for PEFT's LoRA layers while they train. The weights stay PEFT's own.

It computes in the model's dtype from float32 master weights, as autocast would. It also keeps less for the
backward pass: PEFT keeps a float32 copy of each layer's input, and this keeps only the input itself.

Dropout depends on a token's position, and not on its place in the batch. So however a batch is split, among
workers or to fit in memory, its gradient is the same.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Linear

from router_core.experts.replacing import replaced_forwards


@contextmanager
def fused_lora(model: torch.nn.Module, longest: int) -> Iterator[None]:
    """For sequences of up to `longest` tokens. Other kinds of LoRA, such as DoRA, keep PEFT's code."""
    layers: list[Any] = [module for module in model.modules() if _is_plain(module)]
    dropout = Dropout(longest)
    with (
        model.register_forward_pre_hook(dropout.note_positions, with_kwargs=True),
        replaced_forwards({layer: partial(_forward, layer, dropout) for layer in layers}),
    ):
        yield


@dataclass
class Dropout:
    longest: int
    positions: Tensor = field(init=False)  # [tokens], in the running forward pass

    def note_positions(self, model: Any, _: Any, inputs: dict[str, Any]) -> None:
        ids, positions = inputs["input_ids"], inputs.get("position_ids")
        if positions is None:  # a padded batch
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        self.positions = positions.flatten()

    def draw(self, rows: Tensor, share: float) -> tuple[Tensor, float]:
        """The features that each token loses, [tokens, draws], and the chance that a feature is kept.

        It draws the few features to drop, which is much faster than a draw for each feature.
        """
        missed = 1 - 1 / rows.shape[1]  # by one draw
        draws = max(1, round(math.log(1 - share, missed)))
        by_position = torch.randint(rows.shape[1], (self.longest, draws), device=rows.device)
        return by_position[self.positions.to(rows.device)], missed**draws


def _is_plain(layer: Any) -> bool:
    return (
        isinstance(layer, LoraLayer)
        and type(layer).__name__ in ("Linear", "Linear4bit")
        and len(layer.lora_A) == 1
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def _forward(layer: Any, dropout: Dropout, x: Tensor) -> Tensor:
    (name,) = layer.lora_A
    base, rows = layer.base_layer, x.reshape(-1, x.shape[-1])
    share = getattr(layer.lora_dropout[name], "p", 0.0) if layer.training else 0.0
    dropped, kept = dropout.draw(rows, share) if share else (None, 1.0)
    lora = rows, layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name] / kept
    if type(base) is Linear and type(base.weight) is torch.nn.Parameter and base.weight.dtype == x.dtype:
        return _Lora.apply(*lora, dropped, base.weight, base.bias).unflatten(0, x.shape[:-1])
    result = base(x)  # such as a quantised layer
    return result + _Lora.apply(*lora, dropped, None, None).view_as(result).to(result.dtype)


def _zero(values: Tensor, dropped: Tensor | None) -> Tensor:
    """In place."""
    return values if dropped is None else values.scatter_(1, dropped, 0)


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
