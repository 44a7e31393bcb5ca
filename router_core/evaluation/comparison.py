"""Is it worse? One paired comparison for what `train` ships, the quality check, `compare` and the report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

from router_core.evaluation.bootstrap import MIN_UNITS, bootstrap_mean

RowScores = Mapping[str, float | None]  # by sample id. A score is None if the judge gave no verdict

_TELLING_LOSSES = 5  # so many losses, and no win, have a chance of 3% between equal bundles
_RELATIONS = {
    "better": "beats",
    "worse": "loses to",
    "no clear difference": "shows no clear difference from",
    "too few questions": "has too few test questions to be compared with",
}


class Pair(NamedTuple):
    old: float
    new: float
    unit: str


@dataclass(frozen=True)
class Comparison:
    """The interval is that of the paired difference."""

    n: int
    old: float
    new: float
    difference: float
    ci_low: float
    ci_high: float
    verdict: str
    """Of the new side: a key of `_RELATIONS`."""

    @classmethod
    def of(cls, pairs: Sequence[Pair], seed: int = 0) -> Self:
        gain = bootstrap_mean([p.new - p.old for p in pairs], [p.unit for p in pairs], seed)
        by_unit: dict[str, float] = defaultdict(float)
        for pair in pairs:
            by_unit[pair.unit] += pair.new - pair.old
        verdict = "better" if gain.ci_low > 0 else "worse" if gain.ci_high < 0 else "no clear difference"
        signs = [total > 0 for total in by_unit.values() if total]
        if len(by_unit) < MIN_UNITS and not (len(signs) >= _TELLING_LOSSES and len(set(signs)) == 1):
            verdict = "too few questions"
        old, new = fmean(p.old for p in pairs), fmean(p.new for p in pairs)
        return cls(gain.n, old, new, gain.score, gain.ci_low, gain.ci_high, verdict)

    @classmethod
    def between(cls, old: RowScores, new: RowScores, units: Mapping[str, str], seed: int) -> Self | None:
        """On the rows in `units` that both sides have a score for. None if there is no such row."""
        sides = ((old.get(name), new.get(name), unit) for name, unit in sorted(units.items()))
        pairs = [Pair(a, b, unit) for a, b, unit in sides if a is not None and b is not None]
        return cls.of(pairs, seed) if pairs else None

    @property
    def is_worse(self) -> bool:
        """Also if the questions are too few for a verdict: to keep the old side is then the safe choice."""
        return self.ci_high < 0

    @property
    def standard_error(self) -> float:
        return (self.ci_high - self.ci_low) / (2 * 1.96)

    def sentence(self, new: str, old: str, measure: str = "mean score") -> str:
        """`new` and `old` name the two sides."""
        return (
            f"{new} {_RELATIONS[self.verdict]} {old}: {measure} {self.new:.3f} against {self.old:.3f}, "
            f"a difference of {self.difference:+.3f} (95% paired interval {self.ci_low:+.3f} to "
            f"{self.ci_high:+.3f}, {self.n} test questions)."
        )
