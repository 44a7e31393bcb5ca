"""`confidence.json`: the probability that an answer is right, from what serving already knows about it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import CONFIDENCE
from router_core.settings import Settings

MIN_ROWS = 50
PERCENTS = range(1, 100)
_SUREST = -1e-6  # a log-probability, below float32's rounding
# Many sure answers would let the average carry very unsure ones, and those are often to foreign prompts.
_MOST_RISK = 6  # times the share of wrong answers that the target allows
# The fit starts from the model's own probability, and few rows move it only a little.
_PRIOR, _STIFFNESS = np.array([0.0, 1.0, 0.0, 0.0]), np.array([0.1, 1.0, 4.0, 4.0])


class Evidence(NamedTuple):
    logprob: float
    """The sum over the answer's tokens, with the one that ends it."""
    distance: float
    vote: float

    def features(self) -> tuple[float, ...]:
        """Each should rise with the chance of being right."""
        logprob = min(self.logprob, _SUREST)
        return 1.0, logprob - math.log(-math.expm1(logprob)), -self.distance, self.vote


class Calibration(Settings):
    """A logistic regression on `Evidence.features`."""

    weights: tuple[float, float, float, float]
    experts: list[str]
    """The ids of those that it holds for."""
    thresholds: list[float | None] = Field(min_length=len(PERCENTS), max_length=len(PERCENTS))
    """For each of `PERCENTS`, the confidence from which answers are that accurate. None if they never are."""

    @classmethod
    def read(cls, bundle: Bundle) -> Self | None:
        if CONFIDENCE not in bundle.manifest.files:
            return None
        try:
            return cls.model_validate_json(bundle.read(CONFIDENCE))
        except ValueError:
            raise bundle.damaged(f"{CONFIDENCE} cannot be read") from None

    def to_file(self) -> dict[str, bytes]:
        return {CONFIDENCE: self.model_dump_json().encode()}

    def of(self, evidence: Evidence) -> float:
        odds = sum(weight * value for weight, value in zip(self.weights, evidence.features(), strict=True))
        return 0.5 + 0.5 * math.tanh(odds / 2)

    def threshold(self, accuracy: float) -> float:
        """The accuracy is rounded up to a whole percent."""
        found = self.thresholds[PERCENTS.index(math.ceil(round(100 * accuracy, 6)))]
        return math.inf if found is None else found

    @classmethod
    def fit(
        cls, evidence: Sequence[Evidence], right: Sequence[bool], far: Sequence[bool], experts: Sequence[str]
    ) -> Self:
        """A prompt that is `far` is handed over whatever its confidence, so it moves no threshold."""
        from scipy.optimize import minimize  # a serving host may not have it

        features, labels = np.array([own.features() for own in evidence]), np.array(right, float)
        centre, scale = features.mean(axis=0), features.std(axis=0).clip(min=0.05)
        centre[:2], scale[:2] = 0, 1
        scaled = (features - centre) / scale

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            odds, pull = scaled @ weights, _STIFFNESS * (weights - _PRIOR)
            value = (np.logaddexp(0, odds) - labels * odds).sum() + pull @ (weights - _PRIOR) / 2
            return value, scaled.T @ (0.5 + 0.5 * np.tanh(odds / 2) - labels) + pull

        # Validation has no foreign prompts. Without bounds, chance could reward a large distance.
        weights = minimize(loss, _PRIOR, jac=True, bounds=[(None, None), *[(0, None)] * 3]).x / scale
        weights[0] -= weights @ centre
        fitted = cls(weights=tuple(weights), experts=[*experts], thresholds=[None] * len(PERCENTS))
        near = ~np.array(far)
        confidences = np.array([*map(fitted.of, evidence)])
        return fitted.model_copy(update={"thresholds": _thresholds(confidences[near], labels[near])})


def _thresholds(confidences: np.ndarray, right: np.ndarray) -> list[float | None]:
    """Both the count and the calibration must reach an accuracy, because either can be lucky.

    The count assumes one more wrong answer, so that a few right ones promise little.
    """
    order = np.argsort(-confidences, kind="stable")
    ranked, kept = confidences[order], np.arange(1, len(order) + 1)
    reached = np.minimum(right[order].cumsum() / (kept + 1), ranked.cumsum() / kept)
    reached[:-1][ranked[:-1] == ranked[1:]] = 0  # a threshold cannot part equal confidences
    enough = (np.flatnonzero(reached >= percent / 100) for percent in PERCENTS)
    return [
        max(float(ranked[places[-1]]), 1 - _MOST_RISK * (1 - percent / 100)) if len(places) else None
        for percent, places in zip(PERCENTS, enough, strict=True)
    ]
