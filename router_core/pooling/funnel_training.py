"""The loop that trains a Funnel, by any recipe."""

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
from router_core.backbone.tokens import Pair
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


class Recipe(Protocol):
    weights: list[Tensor]
    """Its own, which a checkpoint must keep."""

    def measure(self, batch: list[Pair], training: bool, at_once: int) -> tuple[float, float]:
        """The loss and the cosine. In training it leaves the student's gradients."""

    def pace(self, done: float) -> float:
        """The share of the learning rate when this share of the training is done."""

    def after_step(self) -> None: ...

    def finish(self) -> None: ...


class Pairs(Protocol):
    """The states of questions and their answers, too many to hold at once."""

    @property
    def width(self) -> int: ...

    def count(self, split: Split) -> int: ...

    def pairs(self, split: Split, shuffle: random.Random | None = None) -> Iterator[Pair]: ...


@dataclass(frozen=True)
class Epoch:
    """Means over one split. The training figures are taken while the weights move."""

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
    slot: CheckpointStore | None = None,
) -> tuple[Funnel, list[Epoch]]:
    """The trained student and its curves. Without `targets`, by sample, the recipe is the paper's."""
    config = config.settled(data.count("train"))
    assert config.epochs and config.learning_rate
    torch.manual_seed(seed)
    student = Funnel(data.width, config.width).to(device)
    recipe: Recipe = (
        Alignment(student, config, device)
        if targets is None
        else Distillation(student, targets, Scale.of(data.pairs("train")), config.dropout, device)
    )
    optimizer = torch.optim.AdamW(student.parameters())
    micro_batch = AdaptiveBatchSize(config.batch_size, "pairs")

    def measure(batch: list[Pair], training: bool, at_once: int) -> tuple[float, float]:
        optimizer.zero_grad()
        with torch.set_grad_enabled(training):
            return recipe.measure(batch, training, at_once)

    checkpoints = Checkpoints(
        slot, config.checkpoint_seconds, [*student.parameters(), *recipe.weights], optimizer
    )
    # For each pass over a split, the pairs done and their summed loss and cosine; and the last one's shuffle.
    at = checkpoints.restore() or {"passes": [], "shuffle": random.Random(seed).getstate()}
    shuffle = random.Random()
    shuffle.setstate((at["shuffle"][0], tuple(at["shuffle"][1]), None))
    splits: list[Split] = ["train", "validation"] if data.count("validation") else ["train"]
    passes = list(product(range(1, config.epochs + 1), splits))
    done = sum(pairs for pairs, _, _ in at["passes"])
    if done:
        logger.info("Funnel: going on after %d pairs", done)

    with progress("funnel", config.epochs * sum(map(data.count, splits)), "pair", done) as bar:
        for number in range(max(len(at["passes"]) - 1, 0), len(passes)):
            (epoch, split), at["shuffle"] = passes[number], shuffle.getstate()
            if number == len(at["passes"]):
                at["passes"].append([0, 0.0, 0.0])
            sums, training = at["passes"][number], split == "train"
            remaining = islice(data.pairs(split, shuffle if training else None), sums[0], None)
            for batch in in_batches(remaining, config.batch_size):
                loss, cosine = micro_batch.run(partial(measure, batch, training))
                if not math.isfinite(loss):
                    raise InputError(f"The Funnel diverged in epoch {epoch}. Lower funnel.learning_rate.")
                if training:
                    epochs_done = epoch - 1 + (sums[0] + len(batch) / 2) / data.count(split)
                    optimizer.param_groups[0]["lr"] = config.learning_rate * recipe.pace(
                        epochs_done / config.epochs
                    )
                    optimizer.step()
                    recipe.after_step()
                sums[:] = sums[0] + len(batch), sums[1] + loss * len(batch), sums[2] + cosine * len(batch)
                checkpoints.save_if_due(at)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(len(batch))
    recipe.finish()
    curves = [
        Epoch(epoch, split, loss / pairs, cosine / pairs)
        for (epoch, split), (pairs, loss, cosine) in zip(passes, at["passes"], strict=True)
    ]
    logger.info("Funnel: %s", "; ".join(f"{c.split} loss {c.loss:.3f}" for c in curves[-len(splits) :]))
    return student, curves
