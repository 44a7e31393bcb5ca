"""Choose between systems by their scores on the same validation questions."""

from collections.abc import Mapping
from statistics import fmean

from router_core.evaluation.bootstrap import MIN_UNITS, bootstrap_mean
from router_core.partition.selection import Candidate

EXPERTS, SINGLE_ADAPTER = "experts", "single_adapter"
# By sample id. A score is None if the judge gave no verdict.
RowScores = Mapping[str, float | None]


def choose_rate(scores: Mapping[str, RowScores], losses: Mapping[str, float]) -> list[Candidate]:
    """The learning rate with the best mean score. Among equal scores, the one with the lowest loss."""
    ids = _scored_by_all(*scores.values())
    means = {rate: fmean([own[name] or 0.0 for name in ids] or [0.0]) for rate, own in scores.items()}
    best = max(means, key=lambda rate: (means[rate], -losses[rate]))
    reasons = {True: "it gives the best answers", False: "it gives no better answers"}
    for edge, word in ((max, "higher"), (min, "lower")):
        if best == edge(means, key=float):
            reasons[True] += f". No {word} rate was tried, so add one to experts.single_adapter_rates"
    return [Candidate(rate, mean, rate == best, reasons[rate == best]) for rate, mean in means.items()]


def choose_what_to_ship(
    experts: RowScores, single: RowScores, units: Mapping[str, str], seed: int
) -> list[Candidate]:
    """The experts must lead by more than one standard error, because one adapter is simpler to run.

    A 95% interval would need a validation split of thousands of rows to confirm a gain of 0.03.
    """
    ids = _scored_by_all(experts, single)
    ours, theirs = ([side[name] or 0.0 for name in ids] for side in (experts, single))
    if len({units[name] for name in ids}) < MIN_UNITS:
        pays, reason = False, f"{len(ids)} validation questions are too few to show that routing pays"
    else:
        gain = bootstrap_mean(
            [a - b for a, b in zip(ours, theirs, strict=True)], [units[i] for i in ids], seed
        )
        pays = gain.score > (error := (gain.ci_high - gain.ci_low) / (2 * 1.96))
        reason = (
            f"routing {'pays' if pays else 'does not pay'}: on {len(ids)} validation questions the experts "
            f"score {gain.score:+.3f} against one adapter, with a standard error of {error:.3f}"
        )
    return [
        Candidate(name, fmean(own or [0.0]), chosen, reason if chosen else "")
        for name, own, chosen in ((EXPERTS, ours, pays), (SINGLE_ADAPTER, theirs, not pays))
    ]


def _scored_by_all(*systems: RowScores) -> list[str]:
    return sorted(name for name in systems[0] if all(system[name] is not None for system in systems))
