"""Extract hidden states. Layer L is the output of block L, counted from 0, before any final norm."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.attention import using_attention
from router_core.backbone.batching import batches_by_length, causal_batches
from router_core.backbone.blocks import BlockOutput, StopForward, block_states
from router_core.backbone.model import Backbone
from router_core.backbone.packing import Packing
from router_core.backbone.prompts import Prompt
from router_core.backbone.tokens import TokenStates
from router_core.errors import InputError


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
    *,
    attention: bool = False,
) -> dict[int, list[TokenStates]]:
    """Return, per layer, the states of each prompt's span, on the CPU.

    `advance` is called with the size of each finished batch. Without `attention`, no attention matrix is
    built, and `received` is zero.
    """
    found: dict[int, dict[int, TokenStates]] = {layer: {} for layer in layers}
    sequences, budget = [prompt.ids for prompt in prompts], batch_tokens or backbone.config.batch_tokens
    for batch in (
        causal_batches(sequences, budget)
        if backbone.architecture.causal and backbone.packs
        else batches_by_length(list(map(len, sequences)), budget)
    ):
        packing = backbone.pack([sequences[index] for index in batch])
        slots = packing.slots.cpu()
        for layer, layer_output in _run(backbone, packing, layers, attention).items():
            for row, index in enumerate(batch):
                span = prompts[index].span
                found[layer][index] = TokenStates(
                    layer_output.states[slots[row, span]], layer_output.received[row, span]
                )
        advance(len(batch))
    return {layer: [texts[index] for index in range(len(prompts))] for layer, texts in found.items()}


@torch.no_grad()
def _run(
    backbone: Backbone, packing: Packing, layers: Sequence[int], attention: bool
) -> dict[int, _LayerOutput]:
    outputs = {}

    def before(*_: Any) -> None:
        packing.record, packing.received = attention, None

    def attended(module: Any, inputs: Any, output: Any) -> None:
        weights = output[1] if isinstance(output, tuple) and len(output) > 1 else None
        if isinstance(weights, Tensor) and weights.ndim == 4:
            packing.receive(weights.float())

    def after(layer: int, block: Any, inputs: Any, output: BlockOutput) -> None:
        packing.record = False
        if attention and packing.received is None:
            raise InputError(
                f"Block {layer} of {backbone.config.model} has no attention weights, and the pooler reads "
                "them. Choose another layer or pooler."
            )
        received = torch.zeros(packing.real.shape) if packing.received is None else packing.received.cpu()
        outputs[layer] = _LayerOutput(block_states(output).cpu(), received)
        if layer == max(layers):
            raise StopForward

    with ExitStack() as hooks, backbone.packed(), suppress(StopForward):
        for layer in layers:
            hooks.enter_context(backbone.blocks[layer].register_forward_pre_hook(before))
            hooks.enter_context(backbone.blocks[layer].register_forward_hook(partial(after, layer)))
        if attention and packing.unpacked:  # only eager attention returns its weights
            hooks.enter_context(using_attention(backbone.model, "eager"))
            for module in (part for layer in layers for part in backbone.blocks[layer].children()):
                hooks.enter_context(module.register_forward_hook(attended))
        backbone.model(**packing.model_inputs())
    return outputs
