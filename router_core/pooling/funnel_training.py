"""Align the student's questions with an EMA teacher's answers (section 3.3)."""

import copy
import logging
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.batching import in_batches
from router_core.data.sample import Split
from router_core.errors import InputError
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
    student: Funnel, teacher: Funnel, questions: TokenBatch, answers: TokenBatch, temperature: float
) -> tuple[Tensor, Tensor]:
    """The loss, averaged over the three blocks, and the final vectors' question/answer cosine."""
    asked = [latents.mean(dim=1) for latents in student(questions.states, questions.real)]
    with torch.no_grad():
        answered = [latents.mean(dim=1) for latents in teacher(answers.states, answers.real)]
    losses = [info_nce(q, a, temperature) for q, a in zip(asked, answered, strict=True)]
    return torch.stack(losses).mean(), F.cosine_similarity(asked[-1].detach(), answered[-1]).mean()


@torch.no_grad()
def follow(teacher: Funnel, student: Funnel, ema: float) -> None:
    """The teacher's only update: teacher = ema x teacher + (1 - ema) x student."""
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast, 1 - ema)


def train_funnel(
    data: Pairs, config: FunnelConfig, seed: int, device: torch.device
) -> tuple[Funnel, list[Epoch]]:
    """The trained student and its curves."""
    torch.manual_seed(seed)
    shuffle = random.Random(seed)
    student = Funnel(data.width, config.width).to(device)
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=config.learning_rate)

    curves = []
    splits: list[Split] = ["train", "validation"] if data.count("validation") else ["train"]
    with progress("funnel", config.epochs * sum(map(data.count, splits)), "pair") as bar:
        for epoch in range(1, config.epochs + 1):
            for split in splits:
                training = split == "train"
                loss_sum = cosine_sum = 0.0
                for batch in in_batches(data.pairs(split, shuffle if training else None), config.batch_size):
                    questions, answers = (TokenBatch.of(side, device) for side in zip(*batch, strict=True))
                    with torch.set_grad_enabled(training):
                        loss, cosine = alignment(student, teacher, questions, answers, config.temperature)
                    if training:
                        loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()
                        follow(teacher, student, config.ema)
                    loss_sum += loss.item() * len(batch)
                    cosine_sum += cosine.item() * len(batch)
                    bar.update(len(batch))
                if not math.isfinite(loss_sum):
                    raise InputError(f"The Funnel diverged in epoch {epoch}. Lower funnel.learning_rate.")
                curves.append(
                    Epoch(epoch, split, loss_sum / data.count(split), cosine_sum / data.count(split))
                )
    logger.info("Funnel: %s", "; ".join(f"{c.split} loss {c.loss:.3f}" for c in curves[-len(splits) :]))
    return student, curves
