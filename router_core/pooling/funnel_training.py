"""Align the student's questions with an EMA teacher's answers (section 3.3)."""

import copy
import logging
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from router_core.backbone.batching import in_batches
from router_core.checkpoints import Checkpoints, Slot
from router_core.data.sample import Split
from router_core.errors import InputError
from router_core.memory import Shrinking
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel import Funnel
from router_core.pooling.tokens import TokenBatch, TokenStates
from router_core.progress import progress

logger = logging.getLogger(__name__)

Pair = tuple[TokenStates, TokenStates]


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


def info_nce(questions: Tensor, answers: Tensor, temperature: float) -> Tensor:
    """Eq. 4 on [B, width] vectors: each question against all answers of the batch."""
    logits = F.normalize(questions, dim=1) @ F.normalize(answers, dim=1).T / temperature
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def alignment(
    student: Funnel,
    teacher: Funnel,
    questions: TokenBatch,
    answers: TokenBatch,
    temperature: float,
    at_once: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, averaged over the three blocks, and the final vectors' question/answer cosine."""
    asked = _mean_slots(student, questions, at_once)
    with torch.no_grad():
        answered = _mean_slots(teacher, answers, at_once)
    losses = [info_nce(q, a, temperature) for q, a in zip(asked, answered, strict=True)]
    return torch.stack(losses).mean(), F.cosine_similarity(asked[-1].detach(), answered[-1]).mean()


def _mean_slots(funnel: Funnel, tokens: TokenBatch, at_once: int | None) -> list[Tensor]:
    """The loss needs the whole batch for its negatives, so parts of it are recomputed, not accumulated."""

    def run(states: Tensor, real: Tensor) -> list[Tensor]:
        return [latents.mean(dim=1) for latents in funnel(states, real)]

    if at_once is None or at_once >= len(tokens.states):
        return run(tokens.states, tokens.real)
    parts = zip(tokens.states.split(at_once), tokens.real.split(at_once), strict=True)
    outputs = [checkpoint(run, *part, use_reentrant=False) for part in parts]
    return [torch.cat(block) for block in zip(*outputs, strict=True)]


@torch.no_grad()
def follow(teacher: Funnel, student: Funnel, ema: float) -> None:
    """The teacher's only update: teacher = ema x teacher + (1 - ema) x student."""
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast, 1 - ema)


def train_funnel(
    data: Pairs, config: FunnelConfig, seed: int, device: torch.device, slot: Slot | None = None
) -> tuple[Funnel, list[Epoch]]:
    """The trained student and its curves."""
    torch.manual_seed(seed)
    student = Funnel(data.width, config.width).to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=config.learning_rate)
    micro_batch = Shrinking(config.batch_size, "pairs")

    def measure(batch: list[Pair], training: bool, at_once: int) -> tuple[float, float]:
        optimizer.zero_grad()
        questions, answers = (TokenBatch.of(side, device) for side in zip(*batch, strict=True))
        with torch.set_grad_enabled(training):
            loss, cosine = alignment(student, teacher, questions, answers, config.temperature, at_once)
        if training:
            loss.backward()
        return loss.item(), cosine.item()

    checkpoints = Checkpoints(
        slot, config.checkpoint_seconds, [*student.parameters(), *teacher.parameters()], optimizer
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
                    optimizer.step()
                    follow(teacher, student, config.ema)
                sums[:] = sums[0] + len(batch), sums[1] + loss * len(batch), sums[2] + cosine * len(batch)
                checkpoints.save_if_due(at)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(len(batch))
    curves = [
        Epoch(epoch, split, loss / pairs, cosine / pairs)
        for (epoch, split), (pairs, loss, cosine) in zip(passes, at["passes"], strict=True)
    ]
    logger.info("Funnel: %s", "; ".join(f"{c.split} loss {c.loss:.3f}" for c in curves[-len(splits) :]))
    return student, curves
