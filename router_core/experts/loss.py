"""The loss on the answer tokens, without holding the logits of a whole batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.blocks import StopForward
from router_core.backbone.model import Backbone
from router_core.backbone.packing import Packing
from router_core.experts.examples import Example, own_parts
from router_core.experts.lower_states import LowerStates
from router_core.experts.replacing import replaced_forwards
from router_core.team import TEAM

MAX_LOGITS = 2**25  # at a time: 128 MB in float32, or 128 tokens of Gemma's vocabulary
OutputLayer = Callable[[Tensor], Tensor]  # from states [tokens, d] to float32 logits [tokens, vocabulary]


def run_blocks(backbone: Backbone, packing: Packing) -> tuple[Tensor, OutputLayer]:
    """Return the states [slots, d] that enter the output layer, and the rest of the forward pass.

    Families scale or cap their logits in their own ways. So the rest is the model's own forward pass once
    more, in which the decoder only repeats its result.
    """
    model, inputs, seen = backbone.model, packing.model_inputs(), dict[str, Any]()
    decoder = model.get_submodule(backbone.architecture.blocks.rpartition(".")[0])
    head = model.get_output_embeddings()

    def stop(_: Any, arguments: tuple[Tensor, ...]) -> None:
        seen["states"] = arguments[0]
        raise StopForward

    def output_layer(states: Tensor) -> Tensor:
        with (
            replaced_forwards({decoder: lambda *_, **__: seen["decoded"]} if "decoded" in seen else {}),
            head.register_forward_pre_hook(lambda *_: states[None], prepend=True),
        ):
            return model(**inputs).logits[0].float()

    with (
        decoder.register_forward_hook(lambda _, __, output: seen.update(decoded=output)),
        head.register_forward_pre_hook(stop, prepend=True),
        suppress(StopForward),
    ):
        model(**inputs)
    return seen["states"].flatten(0, 1), output_layer


class Fit(NamedTuple):
    """How well an adapter predicts answers. A smaller tuple is better.

    The loss only breaks ties. An expert is very sure of its topic, so the few rows that are routed to it
    wrongly raise its mean loss even where it gives more right answers.
    """

    wrong_tokens: int
    """Answer tokens that are not the model's first choice."""
    loss: float
    """The mean per answer token."""


def reply_losses(backbone: Backbone, batch: Sequence[Example], lower: LowerStates | None = None) -> Tensor:
    """The loss per answer token. No logits are kept for the backward pass."""
    output_layer, parts = _predict(backbone, batch, lower)
    return torch.cat([_losses(output_layer, states, targets) for states, targets in parts])


def _losses(output_layer: OutputLayer, states: Tensor, targets: Tensor) -> Tensor:
    """A token's loss depends on its own state only, so its gradient there can be taken right away."""
    detached = states.detach().requires_grad_(states.requires_grad)
    losses = F.cross_entropy(output_layer(detached), targets, reduction="none")
    if not states.requires_grad:
        return losses
    (slopes,) = torch.autograd.grad(losses.sum(), detached)
    zero = ((states - states.detach()).float() * slopes).sum(dim=1)
    return losses.detach() + zero.to(losses.device)


def _predict(
    backbone: Backbone, batch: Sequence[Example], lower: LowerStates | None
) -> tuple[OutputLayer, list[tuple[Tensor, Tensor]]]:
    """The state that predicts each answer token, and the token's id, in parts of up to `MAX_LOGITS`."""
    sequences = [example.ids[:-1] for example in batch]
    packing = backbone.pack(sequences)
    predicting_slots = torch.cat(
        [packing.slots[row, [place - 1 for place in e.learned]] for row, e in enumerate(batch)]
    )
    targets = torch.tensor([e.ids[place] for e in batch for place in e.learned], device=packing.slots.device)
    with lower.in_place_of_blocks(sequences, packing) if lower else nullcontext():
        states, output_layer = run_blocks(backbone, packing)
    size = max(1, MAX_LOGITS // backbone.model.config.get_text_config().vocab_size)
    return output_layer, [
        *zip(states[predicting_slots.to(states.device)].split(size), targets.split(size), strict=True)
    ]


@torch.no_grad()
def measure_fit(
    backbone: Backbone, examples: Sequence[Example], batch_size: int, lower: LowerStates | None = None
) -> Fit:
    """Measured without dropout. Training can go on afterwards."""
    was_training = backbone.model.training
    backbone.model.eval()
    wrong, total = 0, 0.0
    try:
        with backbone.packed():
            for batch in own_parts(examples, batch_size, backbone.config.batch_tokens):
                output_layer, parts = _predict(backbone, batch, lower)
                for states, targets in parts:
                    logits = output_layer(states)
                    wrong += int((logits.argmax(dim=1) != targets).sum())
                    total += float(F.cross_entropy(logits, targets, reduction="sum"))
    finally:
        backbone.model.train(was_training)
    wrongs, totals = zip(*TEAM.get().gather((wrong, total)), strict=True)
    return Fit(sum(wrongs), sum(totals) / sum(len(example.learned) for example in examples))
