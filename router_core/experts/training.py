"""Train one LoRA expert (section 5.2, A.4)."""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.checkpoints import Checkpoints, CheckpointStore
from router_core.data.sample import Sample, StudySample
from router_core.errors import InputError
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    reply: list[int]


@dataclass(frozen=True)
class Losses:
    """Mean loss per answer token."""

    train_loss: float
    """The mean over the last tenth of the steps."""
    validation_loss: float | None


def to_examples(backbone: Backbone, samples: Sequence[Sample]) -> list[Example]:
    return [Example(backbone.prompter.question(s).ids, backbone.prompter.reply(s)) for s in samples]


def reply_losses(backbone: Backbone, batch: Sequence[Example]) -> Tensor:
    """The loss per answer token. Prompt tokens have no loss, so their logits are never computed."""
    packing = backbone.pack([example.prompt + example.reply[:-1] for example in batch])
    predicting_slots = torch.cat(
        [packing.slots[row, len(e.prompt) - 1 :][: len(e.reply)] for row, e in enumerate(batch)]
    )
    targets = torch.tensor(
        [token for example in batch for token in example.reply], device=predicting_slots.device
    )
    logits = backbone.model(**packing.model_inputs(), logits_to_keep=predicting_slots).logits[0]
    return F.cross_entropy(logits.float(), targets, reduction="none")


def repeat_shuffled(examples: Sequence[Example], seed: int) -> Iterator[Example]:
    """Repeat the examples forever, reshuffled per epoch, so that a small cluster can fill as many steps."""
    shuffle = random.Random(seed)
    while True:
        yield from shuffle.sample(examples, len(examples))


def balance_sources(samples: Sequence[StudySample]) -> list[StudySample]:
    """Repeat each source to the size of the largest, so that batches draw uniformly from them (A.4)."""
    sizes = Counter(sample.source for sample in samples)
    repeated = (cycle([sample for sample in samples if sample.source == source]) for source in sizes)
    return [sample for rows in repeated for sample in islice(rows, max(sizes.values()))]


def new_optimizer(backbone: Backbone, settings: LoraSettings) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in backbone.model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, lr=settings.learning_rate, weight_decay=0, fused=True)


def training_steps(
    backbone: Backbone,
    batches: Iterator[list[Example]],
    settings: LoraSettings,
    steps: int,
    optimizer: torch.optim.Optimizer | None = None,
    done: int = 0,
) -> Iterator[float]:
    """Train the attached adapter and yield each step's loss. The first `done` steps are skipped."""
    optimizer = optimizer or new_optimizer(backbone, settings)
    (group,), micro_batch = optimizer.param_groups, AdaptiveBatchSize(settings.batch_size, "examples")

    def backward(batch: list[Example], size: int) -> float:
        optimizer.zero_grad()
        tokens, total = sum(len(example.reply) for example in batch), 0.0
        with backbone.packed(), _checkpointing(backbone, settings.gradient_checkpointing):
            for part in in_batches(batch, size):
                loss = reply_losses(backbone, part).sum() / tokens
                loss.backward()
                total += loss.item()
        return total

    backbone.model.train()
    # The defaults of transformers' Trainer: no weight decay, linear decay to zero, clipping at 1.
    for step, batch in islice(enumerate(batches), done, steps):
        loss = micro_batch.run(partial(backward, batch))
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        group["lr"] = settings.learning_rate * (1 - step / steps)
        optimizer.step()
        yield loss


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
    store: CheckpointStore | None = None,
) -> Losses:
    """Train an adapter on the blocks from `first_block` up, and save it as a PEFT folder."""
    torch.manual_seed(seed)
    batches = in_batches(repeat_shuffled(to_examples(backbone, train), seed), settings.batch_size)
    with new_adapter(backbone, settings, first_block) as adapter:
        optimizer = new_optimizer(backbone, settings)
        checkpoints = Checkpoints(
            store, settings.checkpoint_seconds, optimizer.param_groups[0]["params"], optimizer
        )
        losses: list[float] = (checkpoints.restore() or {"losses": []})["losses"]
        done, started = len(losses), time.perf_counter()
        if done:
            logger.info("%s: resuming after step %d", label, done)
        with progress(label, steps, "step", done) as bar:
            for loss in training_steps(backbone, batches, settings, steps, optimizer, done):
                if not math.isfinite(loss):
                    raise InputError(
                        f"{label} diverged at step {len(losses) + 1}. Lower experts.learning_rate."
                    )
                losses.append(loss)
                checkpoints.save_if_due({"losses": losses})
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
        throughput = (steps - done) * settings.batch_size / (time.perf_counter() - started)
        logger.info("%s: loss %.3f, %.1f examples per second", label, losses[-1], throughput)
        held_out = partial(mean_loss, backbone, to_examples(backbone, validation))
        validation_loss = (
            AdaptiveBatchSize(settings.batch_size, "examples").run(held_out) if validation else None
        )
        adapter.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    return Losses(fmean(losses[-math.ceil(steps / 10) :]), validation_loss)


def seconds_per_step(
    backbone: Backbone, train: Sequence[Sample], settings: LoraSettings, first_block: int
) -> float:
    """Time two steps of a throwaway adapter, after one warm-up step."""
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
    # Only reentrant checkpointing needs a gradient at the embeddings. With one, the backward pass would also
    # run through the frozen blocks.
    backbone.model.disable_input_require_grads()
    try:
        yield
    finally:
        backbone.model.activation_checkpointing_disable()
