"""Score an answer with any scorer from the table."""

import json
import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from router_core.data.calls import called_functions, read_calls
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.evaluation.automatic import ScorerChoice
from router_core.evaluation.scorers import SCORERS, find_scorer
from router_core.evaluation.scorers.number import final_result
from router_core.extensions import Extension


@dataclass(frozen=True)
class SourceScorers:
    """The scorers that the gold answers of one source call for."""

    choice: ScorerChoice

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        return cls(ScorerChoice.of(samples))

    def score(self, sample: Sample, answer: str) -> tuple[str, float]:
        """A call often shares words or a number with the text that was wanted, and earns nothing for it."""
        name, score = score_answer(sample, answer, find_scorer(self.choice.name(sample)))
        if sample.format != "call" and (sample.tools or "call" in self.choice.others):
            made, wanted = (read_calls(split_reasoning(t)[1], sample.tools) for t in (answer, sample.answer))
            if made and not wanted:
                return name, 0.0
        return name, score


def score_answer(sample: Sample, answer: str, scorer: Extension) -> tuple[str, float]:
    """The scorer's name and the score. No scorer sees the thinking of the answer or of the gold answer."""
    if sample.format != "mcq":
        sample = replace(sample, answer=split_reasoning(sample.answer)[1])
    with scorer.reporting_errors():
        value = scorer.load()(sample, split_reasoning(answer)[1])
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise InputError(f"The scorer {scorer.name} must return a number, and gave {value!r}.")
    return scorer.name, float(value)


def side_scores(sample: Sample, answer: str, scorer: str) -> list[tuple[str, float]]:
    """What is reported beside a scorer's mean, and counts towards nothing else."""
    is_whole_call = scorer == "call" and sample.format == "call"
    return [score_answer(sample, answer, find_scorer("endpoint"))] if is_whole_call else []


def check_formats(scorer: Extension, samples: Sequence[Sample]) -> None:
    """Refuse a built-in scorer for rows that it cannot score."""
    needed = None if scorer.digest else SCORERS[scorer.name].only_for
    if others := [sample.format for sample in samples if needed not in (None, sample.format)]:
        raise InputError(
            f"The scorer {scorer.name} scores only rows of the format {needed}, but {len(others)} rows have "
            f"another, such as {others[0]}. Leave the scorer out, and each row gets one that fits it."
        )


def majority_answer(samples: Sequence[Sample], scorer: str | None = None) -> str:
    """The best blind guess for samples of one format: the commonest endpoint, letter, result or text.

    For the scorer `call`, the commonest endpoint comes with its commonest arguments.
    """

    def guess(sample: Sample) -> str:
        if sample.format == "call":
            return json.dumps(
                [{"name": name} for name in called_functions(sample.answer)], ensure_ascii=False
            )
        if scorer == "number" and (result := final_result(sample.answer)) is not None:
            return str(result)
        return sample.reply[0] if sample.format == "mcq" else sample.answer

    guesses = [guess(sample) for sample in samples]
    best = _commonest(guesses)
    if scorer == "call":
        return _commonest([s.answer for s, own in zip(samples, guesses, strict=True) if own == best])
    return best


def _commonest(texts: Sequence[str]) -> str:
    return Counter(sorted(texts)).most_common(1)[0][0] if texts else ""
