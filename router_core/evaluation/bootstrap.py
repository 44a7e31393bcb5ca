"""Means with 95% bootstrap intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
MIN_UNITS = 10  # below this an interval means little


@dataclass(frozen=True)
class Estimate:
    n: int
    score: float
    ci_low: float
    ci_high: float


def bootstrap_mean(scores: Sequence[float], units: Sequence[str], seed: int) -> Estimate:
    """The mean with a percentile interval. Whole units (groups of linked rows) are resampled.

    Translations of one question tend to succeed or fail together. Resampling them one by one would count them
    as independent evidence, and the interval would be too narrow.
    """
    _, unit_of = np.unique(units, return_inverse=True)
    sums, sizes = np.bincount(unit_of, weights=scores), np.bincount(unit_of)
    random = np.random.default_rng(seed)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    low, high = np.quantile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [0.025, 0.975])
    return Estimate(len(scores), float(np.mean(scores)), float(low), float(high))
