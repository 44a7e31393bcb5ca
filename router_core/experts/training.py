"""Train one LoRA expert (section 5.2, A.4)."""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.data.sample import Sample, StudySample
from router_core.errors import InputError
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.progress import progress


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    reply: list[int]


@dataclass(frozen=True)
class Losses:
    """Mean losses a reply token."""

    train_loss: float
    """Over the last tenth of the steps."""
    validation_loss: float | None


def to_examples(backbone: Backbone, samples: Sequence[Sample]) -> list[Example]:
    return [Example(backbone.prompter.question(s).ids, backbone.prompter.reply(s)) for s in samples]


def reply_losses(backbone: Backbone, batch: Sequence[Example]) -> Tensor:
    """The loss of each reply token. Prompt tokens have none: they never even reach the vocabulary layer."""
    packing = backbone.pack([example.prompt + example.reply[:-1] for example in batch])
    predictors = torch.cat(
        [packing.slots[row, len(e.prompt) - 1 :][: len(e.reply)] for row, e in enumerate(batch)]
    )
    targets = torch.tensor([token for example in batch for token in example.reply], device=predictors.device)
    logits = backbone.model(**packing.model_inputs(), logits_to_keep=predictors).logits[0]
    return F.cross_entropy(logits.float(), targets, reduction="none")


def repeat_shuffled(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """Endless shuffled passes, so that a small cluster fills as many steps as a large one."""
    shuffle = random.Random(seed)
    while True:
        yield from shuffle.sample(examples, len(examples))


def even_out_sources(samples: Sequence[StudySample]) -> list[StudySample]:
    """Each source repeated to the size of the largest, so that a step draws uniformly from them (A.4)."""
    sizes = Counter(sample.source for sample in samples)
    repeated = (cycle([sample for sample in samples if sample.source == source]) for source in sizes)
    return [sample for rows in repeated for sample in islice(rows, max(sizes.values()))]


def training_steps(
    backbone: Backbone, batches: Iterator[list[Example]], settings: LoraSettings, steps: int
) -> Iterator[float]:
    """Train the adapter that is on the backbone, and yield each step's loss."""
    parameters = [parameter for parameter in backbone.model.parameters() if parameter.requires_grad]
    # The defaults of transformers' Trainer: no weight decay, linear decay to zero, clipping at 1.
    optimizer = torch.optim.AdamW(parameters, lr=settings.learning_rate, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    backbone.model.train()
    for batch in islice(batches, steps):
        with backbone.packed(), _checkpointing(backbone, settings.gradient_checkpointing):
            loss = reply_losses(backbone, batch).mean()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


@torch.no_grad()
def mean_loss(backbone: Backbone, examples: Sequence[Example], batch_size: int) -> float:
    backbone.model.eval()
    with backbone.packed():
        return torch.cat([reply_losses(backbone, b) for b in in_batches(examples, batch_size)]).mean().item()


def train_adapter(
    backbone: Backbone,
    train: Sequence[Sample],
    validation: Sequence[Sample],
    settings: LoraSettings,
    *,
    first_block: int,
    steps: int,
    seed: int,
    folder: Path,
    label: str = "lora",
) -> Losses:
    """Train an adapter on the blocks from `first_block` up, and save it as a PEFT folder."""
    torch.manual_seed(seed)
    batches = in_batches(repeat_shuffled(to_examples(backbone, train), seed), settings.batch_size)
    losses: list[float] = []
    with new_adapter(backbone, settings, first_block) as adapter, progress(label, steps, "step") as bar:
        for loss in training_steps(backbone, batches, settings, steps):
            if not math.isfinite(loss):
                raise InputError(f"{label} diverged at step {len(losses) + 1}. Lower experts.learning_rate.")
            losses.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
        held_out = to_examples(backbone, validation)
        validation_loss = mean_loss(backbone, held_out, settings.batch_size) if held_out else None
        adapter.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    return Losses(fmean(losses[-math.ceil(steps / 10) :]), validation_loss)


def seconds_a_step(
    backbone: Backbone, train: Sequence[Sample], settings: LoraSettings, first_block: int
) -> float:
    """Time two steps of an adapter that is then thrown away, after one step of warming up."""
    examples = to_examples(backbone, train[: 3 * settings.batch_size])
    batches = in_batches(repeat_shuffled(examples, seed=0), settings.batch_size)
    with new_adapter(backbone, settings, first_block):
        ends = [time.perf_counter() for _ in training_steps(backbone, batches, settings, steps=3)]
    return (ends[-1] - ends[0]) / 2


@contextmanager
def _checkpointing(backbone: Backbone, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    backbone.model.activation_checkpointing_enable()
    # Only reentrant checkpoints need a gradient at the embeddings; it would drag the backward pass
    # through the frozen blocks.
    backbone.model.disable_input_require_grads()
    try:
        yield
    finally:
        backbone.model.activation_checkpointing_disable()
