"""The paper's recipe: align the student's questions with an EMA teacher's answers (section 3.3)."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from router_core.backbone.tokens import SampleStates, TokenBatch
from router_core.pooling.config import FunnelConfig
from router_core.pooling.funnel import Funnel


class Alignment:
    def __init__(self, student: Funnel, config: FunnelConfig, device: torch.device) -> None:
        self._student, self._config, self._device = student, config, device
        self._teacher = copy.deepcopy(student).requires_grad_(False)
        self.weights: list[Tensor] = list(self._teacher.parameters())

    def measure(
        self, batch: list[SampleStates], training: bool, micro_batch_size: int
    ) -> tuple[float, float]:
        questions = TokenBatch.of([pair.question for pair in batch], self._device)
        answers = TokenBatch.of([pair.answer for pair in batch], self._device)
        loss, cosine = alignment(
            self._student, self._teacher, questions, answers, self._config.temperature, micro_batch_size
        )
        if training:
            loss.backward()
        return loss.item(), cosine.item()

    def lr_factor(self, done: float) -> float:
        return 1.0

    def after_step(self) -> None:
        follow(self._teacher, self._student, self._config.ema)

    def finish(self) -> None:
        """The student needs no final change."""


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
    micro_batch_size: int,
) -> tuple[Tensor, Tensor]:
    """The loss, averaged over the three blocks, and the cosine of the final question and answer vectors."""
    question_vectors = _mean_slots(student, questions, micro_batch_size)
    with torch.no_grad():
        answer_vectors = _mean_slots(teacher, answers, micro_batch_size)
    losses = [info_nce(q, a, temperature) for q, a in zip(question_vectors, answer_vectors, strict=True)]
    return torch.stack(losses).mean(), F.cosine_similarity(
        question_vectors[-1].detach(), answer_vectors[-1]
    ).mean()


def _mean_slots(funnel: Funnel, tokens: TokenBatch, micro_batch_size: int) -> list[Tensor]:
    """Each block's mean over its slots, computed `micro_batch_size` rows at a time.

    The loss needs the whole batch as negatives, so this uses activation checkpointing instead of gradient
    accumulation.
    """

    def run(states: Tensor, real: Tensor) -> list[Tensor]:
        return [latents.mean(dim=1) for latents in funnel(states, real)]

    if micro_batch_size >= len(tokens.states):
        return run(tokens.states, tokens.real)
    parts = zip(tokens.states.split(micro_batch_size), tokens.real.split(micro_batch_size), strict=True)
    outputs = [checkpoint(run, *part, use_reentrant=False) for part in parts]
    return [torch.cat(block) for block in zip(*outputs, strict=True)]


@torch.no_grad()
def follow(teacher: Funnel, student: Funnel, ema: float) -> None:
    """The teacher's only update: teacher = ema x teacher + (1 - ema) x student."""
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.lerp_(fast, 1 - ema)
