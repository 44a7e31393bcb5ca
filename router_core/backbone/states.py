"""Extract hidden states. Layer L is the output of block L, counted from 0, before any final norm."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.batching import batches_by_length, causal_batches
from router_core.backbone.model import Backbone
from router_core.backbone.packing import Packing
from router_core.backbone.prompts import Prompt
from router_core.backbone.tokens import TokenStates


class StopForward(Exception):
    """Raised to stop the forward pass once the last requested block has run."""


@dataclass(frozen=True)
class _LayerOutput:
    states: Tensor  # [N, d], by slot
    received: Tensor  # [B, T]


def read_states(
    backbone: Backbone,
    prompts: Sequence[Prompt],
    layers: Sequence[int],
    advance: Callable[[int], object] = lambda done: None,
    batch_tokens: int | None = None,
) -> dict[int, list[TokenStates]]:
    """Return, per layer, the states of each prompt's span, on the CPU.

    `advance` is called with the size of each finished batch.
    """
    found: dict[int, dict[int, TokenStates]] = {layer: {} for layer in layers}
    sequences, budget = [prompt.ids for prompt in prompts], batch_tokens or backbone.config.batch_tokens
    for batch in (
        causal_batches(sequences, budget)
        if backbone.architecture.causal
        else batches_by_length(list(map(len, sequences)), budget)
    ):
        packing = backbone.pack([sequences[index] for index in batch])
        slots = packing.slots.cpu()
        for layer, layer_output in _run(backbone, packing, layers).items():
            for row, index in enumerate(batch):
                span = prompts[index].span
                found[layer][index] = TokenStates(
                    layer_output.states[slots[row, span]], layer_output.received[row, span]
                )
        advance(len(batch))
    return {layer: [texts[index] for index in range(len(prompts))] for layer, texts in found.items()}


def block_states(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """A block's output as a [tokens, d] tensor."""
    return (output[0] if isinstance(output, tuple) else output).flatten(0, 1)


@torch.no_grad()
def _run(backbone: Backbone, packing: Packing, layers: Sequence[int]) -> dict[int, _LayerOutput]:
    outputs = {}

    def before(*_: Any) -> None:
        packing.record = True

    def after(layer: int, block: Any, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
        packing.record = False
        outputs[layer] = _LayerOutput(block_states(output).cpu(), packing.received.cpu())
        if layer == max(layers):
            raise StopForward

    with ExitStack() as hooks, backbone.packed(), suppress(StopForward):
        for layer in layers:
            hooks.enter_context(backbone.blocks[layer].register_forward_pre_hook(before))
            hooks.enter_context(backbone.blocks[layer].register_forward_hook(partial(after, layer)))
        backbone.model(**packing.model_inputs())
    return outputs
