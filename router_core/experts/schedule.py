"""The rules that give a trunk its learning rate and its length."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from router_core.data.sample import StudySample

RATES = (1e-4, 3e-4, 1e-3)
# A few steps favour a rate that is too high for long training. So a rate is probed at this multiple.
PROBE_FACTOR = 3
MIN_VALIDATION_ROWS = 32
FALLBACK_PASSES = 3
FALLBACK_STEPS = 60
TIME_LIMIT = "the time limit"  # how the reason for a length starts, if that cut it short
_SHORTEST_PROBE, _LONGEST_PROBE = 4, 12
_SHORTEST_PASS = 48
_MIN_GAIN = 0.05
_FEWEST_OF_A_KIND = 16


class Check(NamedTuple):
    """How the trunk did on the validation rows."""

    step: int
    wrong_tokens: int
    loss: float
    by_kind: Sequence[int] = ()
    """The wrong tokens of each of the rows' `kinds`."""


def kinds(rows: Sequence[StudySample]) -> list[list[StudySample]]:
    """The rows by source and format. Kinds with few rows count as one, or chance would keep a trunk going."""
    sizes, found = Counter((row.source, row.format) for row in rows), defaultdict(list)
    for row in rows:
        kind = row.source, row.format
        found[kind if sizes[kind] >= _FEWEST_OF_A_KIND else None].append(row)
    return [*found.values()]


@dataclass(frozen=True)
class Schedule:
    """Validation takes time, and gains shrink. So each check comes 1.41 times as late as the one before."""

    steps_per_pass: int

    @property
    def shortest(self) -> int:
        """No trunk levels off before it has seen every example, or before it has learned the format."""
        return max(self.steps_per_pass, _SHORTEST_PASS)

    @property
    def typical(self) -> int:
        """For estimates. Our data sets level off after one and a half to six passes."""
        return 4 * self.shortest

    @property
    def fallback_steps(self) -> int:
        """Of the trunk and its decay together, if there are too few validation rows."""
        return max(FALLBACK_PASSES * self.steps_per_pass, FALLBACK_STEPS)

    def checks(self) -> Iterator[int]:
        return (round(self.shortest * 2 ** (number / 2)) for number in count(-1))

    def next_check(self, step: int) -> int:
        """The first one at or after this step."""
        return next(due for due in self.checks() if due >= step)


def levelled_at(checks: Sequence[Check]) -> int | None:
    """The first check with hardly fewer wrong tokens than the one at half its steps, in all and by kind.

    Between neighbouring checks, chance hides such a gain.
    The loss would mislead. It rises as a model grows sure of itself, while its answers still improve.
    """
    for number, now in enumerate(checks):
        back = 2 if now.wrong_tokens else 1
        if number >= back and not _improves(now, checks[: number - back + 1]):
            return now.step
    return None


def _improves(now: Check, earlier: Sequence[Check]) -> bool:
    """Prose has many wrong tokens that no training removes, and they would hide what short answers gain.

    A kind must beat its best earlier count by more than chance, which is about half its square root.
    """
    if now.wrong_tokens < (1 - _MIN_GAIN) * earlier[-1].wrong_tokens:
        return True
    least = map(min, zip(*(check.by_kind for check in earlier if check.by_kind), strict=True))
    pairs = zip(least, now.by_kind, strict=False)
    return any(best - wrong > max(_MIN_GAIN * best, math.sqrt(best) / 2) for best, wrong in pairs)


def trunk_steps(total: int, share: float) -> int:
    return math.ceil(share * total - 1e-9)


def total_steps(trunk: int, share: float) -> int:
    """The most steps whose trunk has this length."""
    return math.floor(trunk / share + 1e-9)


def probe_steps(total: int, rates: int, asked_for: bool = False) -> int:
    """Per rate. The probes take at most a sixth of a run's `total` steps, and a second decay takes a third.

    It is 0 if probes of that length would show nothing, unless the user has `asked_for` them.
    """
    steps = min((total // 2 - total // 3) // rates, _LONGEST_PROBE)
    return steps if steps >= _SHORTEST_PROBE else _SHORTEST_PROBE * asked_for
