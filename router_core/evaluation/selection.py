"""Choose between systems by their scores on the same validation questions."""

from collections.abc import Mapping

from router_core.evaluation.bootstrap import MIN_UNITS
from router_core.evaluation.comparison import Comparison, RowScores
from router_core.partition.selection import Candidate

EXPERTS, SINGLE_ADAPTER = "experts", "single_adapter"


def choose_what_to_ship(
    experts: RowScores, single: RowScores, units: Mapping[str, str], seed: int
) -> list[Candidate]:
    """The experts must lead by more than one standard error, because one adapter is simpler to run.

    A 95% interval would need a validation split of thousands of rows to confirm a gain of 0.03.
    """
    ids = _scored_by_all(experts, single)
    gain = Comparison.between(single, experts, {name: units[name] for name in ids}, seed)
    if gain is None or len({units[name] for name in ids}) < MIN_UNITS:
        pays, reason = False, f"{len(ids)} validation questions are too few to show that routing pays"
    else:
        pays = gain.difference > gain.standard_error
        reason = (
            f"on {gain.n} validation questions the experts score {gain.difference:+.3f} against one adapter, "
            f"which is {'a' if pays else 'no'} lead beyond the standard error of {gain.standard_error:.3f}"
        )
    return [
        Candidate(EXPERTS, gain.new if gain else 0.0, pays, reason if pays else ""),
        Candidate(SINGLE_ADAPTER, gain.old if gain else 0.0, not pays, "" if pays else reason),
    ]


def _scored_by_all(*systems: RowScores) -> list[str]:
    return sorted(name for name in systems[0] if all(system[name] is not None for system in systems))
