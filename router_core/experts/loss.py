"""The loss of an adapter: cross-entropy on the answer tokens only."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.data.sample import Sample
from router_core.experts.lower_states import LowerStates


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    reply: list[int]


def to_example(backbone: Backbone, sample: Sample) -> Example:
    return Example(backbone.prompter.question(sample).ids, backbone.prompter.reply(sample))


def to_examples(backbone: Backbone, samples: Sequence[Sample]) -> list[Example]:
    return [to_example(backbone, sample) for sample in samples]


def reply_losses(backbone: Backbone, batch: Sequence[Example], lower: LowerStates | None = None) -> Tensor:
    """The loss per answer token. Prompt tokens have no loss, so their logits are never computed."""
    sequences = [example.prompt + example.reply[:-1] for example in batch]
    packing = backbone.pack(sequences)
    predicting_slots = torch.cat(
        [packing.slots[row, len(e.prompt) - 1 :][: len(e.reply)] for row, e in enumerate(batch)]
    )
    targets = torch.tensor(
        [token for example in batch for token in example.reply], device=predicting_slots.device
    )
    with lower.in_place_of_blocks(sequences, packing) if lower else nullcontext():
        logits = backbone.model(**packing.model_inputs(), logits_to_keep=predicting_slots).logits[0]
    return F.cross_entropy(logits.float(), targets, reduction="none")


@torch.no_grad()
def mean_loss(
    backbone: Backbone, examples: Sequence[Example], batch_size: int, lower: LowerStates | None = None
) -> float:
    """Measured without dropout. Training can go on afterwards."""
    was_training = backbone.model.training
    backbone.model.eval()
    try:
        with backbone.packed():
            losses = [reply_losses(backbone, batch, lower) for batch in in_batches(examples, batch_size)]
    finally:
        backbone.model.train(was_training)
    return torch.cat(losses).mean().item()
