"""The loss of an adapter: cross-entropy on the answer tokens only."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.model import Backbone
from router_core.experts.examples import Example, in_parts
from router_core.experts.lower_states import LowerStates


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
    """The loss per answer token."""
    return F.cross_entropy(*_predict(backbone, batch, lower), reduction="none")


def _predict(
    backbone: Backbone, batch: Sequence[Example], lower: LowerStates | None
) -> tuple[Tensor, Tensor]:
    """The logits and the id of each answer token. Prompt tokens have no loss, so they get no logits."""
    sequences = [example.ids[:-1] for example in batch]
    packing = backbone.pack(sequences)
    predicting_slots = torch.cat(
        [packing.slots[row, [place - 1 for place in e.learned]] for row, e in enumerate(batch)]
    )
    targets = torch.tensor([e.ids[place] for e in batch for place in e.learned], device=packing.slots.device)
    with (
        lower.in_place_of_blocks(sequences, packing) if lower else nullcontext(),
        backbone.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: inputs[0].flatten(0, 1)[predicting_slots][None], prepend=True
        ),
    ):
        logits = backbone.model(**packing.model_inputs()).logits[0]
    return logits.float(), targets


@torch.no_grad()
def measure_fit(
    backbone: Backbone, examples: Sequence[Example], batch_size: int, lower: LowerStates | None = None
) -> Fit:
    """Measured without dropout. Training can go on afterwards."""
    was_training = backbone.model.training
    backbone.model.eval()
    wrong, losses = 0, []
    try:
        with backbone.packed():
            for batch in in_parts(examples, batch_size, backbone.config.batch_tokens):
                logits, targets = _predict(backbone, batch, lower)
                wrong += int((logits.argmax(dim=1) != targets).sum())
                losses.append(F.cross_entropy(logits, targets, reduction="none"))
    finally:
        backbone.model.train(was_training)
    return Fit(wrong, torch.cat(losses).mean().item())
