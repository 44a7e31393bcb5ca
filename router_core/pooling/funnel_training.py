"""The Funnel's training loop, shared by all recipes."""

import logging
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Protocol

import torch
from torch import Tensor

from router_core.backbone.batching import in_batches
from router_core.backbone.tokens import SampleStates
from router_core.checkpoints import Checkpoints, CheckpointStore
from router_core.data.sample import Split
from router_core.errors import InputError
from router_core.memory import AdaptiveBatchSize
from router_core.pooling.alignment import Alignment
from router_core.pooling.config import FunnelConfig
from router_core.pooling.distillation import Distillation, Scale
from router_core.pooling.funnel import Funnel
from router_core.progress import progress

logger = logging.getLogger(__name__)


class Objective(Protocol):
    weights: list[Tensor]
    """Its own tensors, which a checkpoint must include."""

    def measure(
        self, batch: list[SampleStates], training: bool, micro_batch_size: int
    ) -> tuple[float, float]:
        """Return the batch's loss and cosine, using micro-batches of at most `micro_batch_size` pairs.

        With `training`, this also computes the student's gradients.
        """

    def lr_factor(self, done: float) -> float:
        """The learning rate multiplier when the fraction `done` of training is complete."""

    def after_step(self) -> None: ...

    def finish(self) -> None: ...


class Pairs(Protocol):
    """The hidden states of questions and their answers, streamed because they may not fit in memory."""

    @property
    def width(self) -> int: ...

    def count(self, split: Split) -> int: ...

    def pairs(self, split: Split, shuffle: random.Random | None = None) -> Iterator[SampleStates]: ...


@dataclass(frozen=True)
class Epoch:
    """One epoch's means over one split. Training values are measured while the weights change."""

    epoch: int
    split: Split
    loss: float
    cosine: float


def train_funnel(
    data: Pairs,
    targets: Mapping[str, Tensor] | None,
    config: FunnelConfig,
    seed: int,
    device: torch.device,
    store: CheckpointStore | None = None,
) -> tuple[Funnel, list[Epoch]]:
    """Return the trained student and its curves.

    `targets` maps sample ids to the vectors to distil. If it is None, the paper's recipe is used.
    """
    config = config.with_defaults(data.count("train"))
    assert config.epochs and config.learning_rate
    torch.manual_seed(seed)
    student = Funnel(data.width, config.width).to(device)
    objective: Objective = (
        Alignment(student, config, device)
        if targets is None
        else Distillation(student, targets, Scale.of(data.pairs("train")), config.dropout, device)
    )
    optimizer = torch.optim.AdamW(student.parameters())
    micro_batch = AdaptiveBatchSize(config.batch_size, "pairs")

    def measure(batch: list[SampleStates], training: bool, micro_batch_size: int) -> tuple[float, float]:
        optimizer.zero_grad()
        with torch.set_grad_enabled(training):
            return objective.measure(batch, training, micro_batch_size)

    checkpoints = Checkpoints(
        store, config.checkpoint_seconds, [*student.parameters(), *objective.weights], optimizer
    )
    # `passes` holds [pairs done, summed loss, summed cosine] for each pass over a split. `shuffle` is the
    # random state at the start of the latest pass.
    position = checkpoints.restore() or {"passes": [], "shuffle": random.Random(seed).getstate()}
    shuffle = random.Random()
    shuffle.setstate((position["shuffle"][0], tuple(position["shuffle"][1]), None))
    splits: list[Split] = ["train", "validation"] if data.count("validation") else ["train"]
    passes = list(product(range(1, config.epochs + 1), splits))
    done = sum(pairs for pairs, _, _ in position["passes"])
    if done:
        logger.info("Funnel: resuming after %d pairs", done)

    with progress("funnel", config.epochs * sum(map(data.count, splits)), "pair", done) as bar:
        for number in range(max(len(position["passes"]) - 1, 0), len(passes)):
            (epoch, split), position["shuffle"] = passes[number], shuffle.getstate()
            if number == len(position["passes"]):
                position["passes"].append([0, 0.0, 0.0])
            sums, training = position["passes"][number], split == "train"
            remaining = islice(data.pairs(split, shuffle if training else None), sums[0], None)
            for batch in in_batches(remaining, config.batch_size):
                loss, cosine = micro_batch.run(partial(measure, batch, training))
                if not math.isfinite(loss):
                    raise InputError(f"The Funnel diverged in epoch {epoch}. Lower funnel.learning_rate.")
                if training:
                    epochs_done = epoch - 1 + (sums[0] + len(batch) / 2) / data.count(split)
                    optimizer.param_groups[0]["lr"] = config.learning_rate * objective.lr_factor(
                        epochs_done / config.epochs
                    )
                    optimizer.step()
                    objective.after_step()
                sums[:] = sums[0] + len(batch), sums[1] + loss * len(batch), sums[2] + cosine * len(batch)
                checkpoints.save_if_due(position)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(len(batch))
    objective.finish()
    curves = [
        Epoch(epoch, split, loss / pairs, cosine / pairs)
        for (epoch, split), (pairs, loss, cosine) in zip(passes, position["passes"], strict=True)
    ]
    logger.info("Funnel: %s", "; ".join(f"{c.split} loss {c.loss:.3f}" for c in curves[-len(splits) :]))
    return student, curves
