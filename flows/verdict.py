"""Whether routing was worth it, in plain words."""

from collections import defaultdict
from statistics import fmean

from router_core.evaluation.bootstrap import Estimate, bootstrap_mean
from storage.warehouse import query, read_sql
from storage.workspace import Workspace

_RIVALS = {
    "base": "the base model",
    "multi_task_equal_compute": "one adapter at equal compute",
    "multi_task": "one adapter at one expert's compute",
    "by_source": "one adapter a source",
    "majority": "the commonest answer",
}
_MEASURES = {"endpoint": "endpoint accuracy", "choice": "multiple-choice accuracy", "chrf": "chrF"}
_FEWEST_UNITS = 10  # below this a bootstrap interval means little


def verdict(workspace: str, run: str, seed: int) -> list[str]:
    """A sentence for each baseline and scorer of a run that has one routed system."""
    pairs = defaultdict(list)
    for row in query(Workspace.open(workspace), read_sql("paired_answers"), [run]).to_pylist():
        pairs[row["scorer"], row["system"]].append(row)
    lines = []
    for (scorer, system), rows in pairs.items():
        units = [row["unit"] for row in rows]
        gain = bootstrap_mean([row["routed"] - row["rival"] for row in rows], units, seed)
        routed, rival = (fmean(row[side] for row in rows) for side in ("routed", "rival"))
        lines.append(
            f"Routing {outcome(gain, len(set(units)))} {_RIVALS[system]}: {_MEASURES[scorer]} {routed:.3f} "
            f"against {rival:.3f}, a difference of {gain.score:+.3f} (95% paired interval "
            f"{gain.ci_low:+.3f} to {gain.ci_high:+.3f}, {gain.n} test questions)."
        )
    return lines


def outcome(gain: Estimate, units: int) -> str:
    if units < _FEWEST_UNITS:
        return "has too few test questions to be compared with"
    return (
        "beats" if gain.ci_low > 0 else "loses to" if gain.ci_high < 0 else "shows no clear difference from"
    )
