"""Check that the packed path gives the states of the model's own forward pass, block by block."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.attention import Attention, using_attention
from router_core.backbone.blocks import BlockOutput, StopForward, block_tensor
from router_core.backbone.packing import Packing

_QUANTILE = 0.8  # of the tokens' errors. In a mixture, rounding sends a few tokens to other experts
# The relative error of one block's states. Rounding alone gives about 1e-6, and 5e-3 in bfloat16.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2, torch.float16: 4e-2}


@dataclass
class _Watched:
    """A layout that notes the window of each attention call."""

    packing: Packing
    windows: list[int | None] = field(default_factory=list)

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.windows.append(attention.window)
        return self.packing.attend(block, attention, q, k, v)


@torch.no_grad()
def packing_fault(
    model: Any, blocks: torch.nn.ModuleList, windowed: list[bool], packed: Packing, plain: Packing
) -> str | None:
    """What is wrong with the packed path, if anything. Both batches hold the same sequences."""
    expected: list[Tensor] = []
    errors: list[float] = []
    layout = _Watched(packed)

    def compare(number: int, states: Tensor) -> None:
        right = expected[number].flatten(0, 1)[packed.owners].view_as(states)
        error = (states - right).float().norm(dim=-1) / right.float().norm(dim=-1).clamp(min=1e-9)
        errors.append(error.flatten()[packed.real.flatten()[packed.owners]].quantile(_QUANTILE).item())
        states.copy_(right)  # so that rounding errors do not add up over the blocks

    _run(model, blocks, plain.model_inputs(), lambda _, states: expected.append(states.clone()))
    try:
        with using_attention(model):
            _run(model, blocks, packed.model_inputs() | {"layout": layout}, compare)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any model's code runs here
        return f"it fails on a packed batch ({type(error).__name__})"
    if len(layout.windows) != len(blocks):
        return "its blocks do not each have one attention layer"
    # The sequences are too short to show a missing window.
    if any(wanted and not given for wanted, given in zip(windowed, layout.windows, strict=False)):
        return "it applies its sliding window only through a mask"
    if wrong := [error for error in errors if not error <= _TOLERANCE[model.dtype]]:
        return f"a packed batch gives other states (relative error {max(wrong):.2g})"
    return None


def _run(
    model: Any, blocks: torch.nn.ModuleList, inputs: dict[str, Any], see: Callable[[int, Tensor], None]
) -> None:
    def after(number: int, block: Any, arguments: Any, output: BlockOutput) -> None:
        see(number, block_tensor(output))
        if number == len(blocks) - 1:
            raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(after, number)))
        model(**inputs)
