"""Whether routing was worth it, in plain words."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from router_core.evaluation.bootstrap import MIN_UNITS, Estimate, bootstrap_mean
from router_core.evaluation.scorers import graded_scorers
from storage.report.names import measure_title, partition_name
from storage.warehouse import RunResults

_RIVALS = {
    "base": "the base model",
    "single_adapter": "one adapter on all blocks",
    "multi_task_equal_compute": "one adapter at equal compute",
    "multi_task": "one adapter at one expert's compute",
    "by_source": "one adapter per source",
    "majority": "the most common answer",
    "best_single": "the best single adapter",
    "nearest_centroid": "nearest-centroid routing",
    "oracle": "the oracle",
}


def verdict(results: RunResults) -> Iterator[str]:
    """One comparison per baseline and scorer. Among several routed systems, each regime's best is used."""
    seed = results.rows("report_runs")[0]["seed"]
    systems = results.rows("best_routed", graded_scorers())
    for best in systems:
        if best["among"] > 1:
            yield (
                f"The best of {best['among']} routed systems in the {best['regime']} regime is "
                f"{partition_name(best)} with K = {best['k']}. "
                "It was picked on the test questions, so its score is optimistic."
            )
        subject = "Routing" if len(systems) == 1 else f"Routing ({best['regime']})"
        pairs = defaultdict(list)
        for row in results.rows("paired_answers", best["partition_id"], best["regime"], best["layer"]):
            if row["system"] in _RIVALS:
                same = row["regime"] in (None, best["regime"]) or row["system"] == "single_adapter"
                other_blocks = "" if same else f" ({row['regime']})"
                pairs[row["scorer"], _RIVALS[row["system"]] + other_blocks].append(row)
        for (scorer, rival), rows in pairs.items():
            yield _sentence(subject, rival, measure_title(scorer), rows, seed)
            if rival == _RIVALS["oracle"] and (single := pairs.get((scorer, _RIVALS["best_single"]))):
                yield from _gap_closed(single, rows)
    yield from _shipped(results)


def _shipped(results: RunResults) -> Iterator[str]:
    """What `train` put into the bundle, if it had the choice."""
    for row in results.rows("summary_choices"):
        if row["setting"] == "ship" and row["chosen"]:
            content = "the experts" if row["value"] == "experts" else "one adapter"
            yield f"The bundle has {content}, because {row['reason']}."


def _gap_closed(single: list[dict[str, Any]], oracle: list[dict[str, Any]]) -> Iterator[str]:
    floor, ceiling = (fmean(row["rival"] for row in rows) for rows in (single, oracle))
    if ceiling > floor:
        share = (fmean(row["routed"] for row in single) - floor) / (ceiling - floor)
        yield f"It closes {share:.0%} of the gap between the best single adapter and the oracle."


def _sentence(subject: str, name: str, measure: str, rows: list[dict[str, Any]], seed: int) -> str:
    units = [row["unit"] for row in rows]
    gain = bootstrap_mean([row["routed"] - row["rival"] for row in rows], units, seed)
    routed, rival = (fmean(row[side] for row in rows) for side in ("routed", "rival"))
    return (
        f"{subject} {outcome(gain, len(set(units)))} {name}: {measure} {routed:.3f} "
        f"against {rival:.3f}, a difference of {gain.score:+.3f} (95% paired interval "
        f"{gain.ci_low:+.3f} to {gain.ci_high:+.3f}, {gain.n} test questions)."
    )


def outcome(gain: Estimate, units: int) -> str:
    if units < MIN_UNITS:
        return "has too few test questions to be compared with"
    return (
        "beats" if gain.ci_low > 0 else "loses to" if gain.ci_high < 0 else "shows no clear difference from"
    )
