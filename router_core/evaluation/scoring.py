"""Score an answer with any scorer from the table."""

import json
import math
import numbers
from collections import Counter
from collections.abc import Sequence

import numpy as np

from router_core.data.calls import called_endpoints
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.evaluation.scorers import DEFAULT_SCORERS, SCORERS, find_scorer
from router_core.extensions import Extension


def score_answer(sample: Sample, answer: str, scorer: Extension | None = None) -> tuple[str, float]:
    """The scorer's name and the score. By default, the sample's format chooses the scorer."""
    scorer = scorer or find_scorer(DEFAULT_SCORERS[sample.format])
    with scorer.reporting_errors():
        value = scorer.load()(sample, answer)
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise InputError(f"The scorer {scorer.name} must return a number, and gave {value!r}.")
    return scorer.name, float(value)


def check_formats(scorer: Extension, samples: Sequence[Sample]) -> None:
    """Refuse a built-in scorer for rows that it cannot score."""
    needed = None if scorer.digest else SCORERS[scorer.name].only_for
    if others := [sample.format for sample in samples if needed not in (None, sample.format)]:
        raise InputError(
            f"The scorer {scorer.name} scores only rows of the format {needed}, but {len(others)} rows have "
            f"another, such as {others[0]}. Leave the scorer out, and each row gets the one for its format."
        )


def majority_answer(samples: Sequence[Sample]) -> str:
    """The best blind guess for samples of one format: the commonest endpoint, letter or text."""

    def guess(sample: Sample) -> str:
        if sample.format == "call":
            return json.dumps(
                [{"name": name} for name in called_endpoints(sample.answer)], ensure_ascii=False
            )
        return sample.reply[0] if sample.format == "mcq" else sample.answer

    return Counter(sorted(map(guess, samples))).most_common(1)[0][0] if samples else ""
