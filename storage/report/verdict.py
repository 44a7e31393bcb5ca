"""Whether routing was worth it, in plain words."""

from collections.abc import Iterator

from router_core.evaluation.comparison import Comparison
from storage.report.comparison import Answers, answers_by_system, best_routed, compare
from storage.report.names import RIVALS, Row, measure_title, partition_name
from storage.warehouse import RunResults


def verdict(results: RunResults) -> Iterator[str]:
    """One comparison per baseline and scorer. Among several routed systems, each regime's best is used."""
    seed = results.rows("report_runs")[0]["seed"]
    systems = best_routed(results)
    for best in systems:
        if best["among"] > 1:
            yield (
                f"The best of {best['among']} routed systems in the {best['regime']} regime is "
                f"{partition_name(best)} with K = {best['k']}. "
                "It was picked on the test questions, so its score is optimistic."
            )
        answers = answers_by_system(results, best)
        subject = "Routing" if len(systems) == 1 else f"Routing ({best['regime']})"
        subject = "The new bundle" if "previous" in answers else subject
        for scorer in sorted({row["scorer"] for row in answers["routed"].values()}):
            routed = {name: row for name, row in answers["routed"].items() if row["scorer"] == scorer}
            found = {rival: compare(routed, answers[rival], seed) for rival in answers if rival in RIVALS}
            for rival, pair in found.items():
                if pair:
                    name, measure = _rival_name(rival, answers[rival], best), measure_title(scorer)
                    yield pair.sentence(subject, name, measure)
                if pair and rival == "oracle" and (single := found.get("best_single")):
                    yield from _gap_closed(single, pair)
    if choice := ship_choice(results):
        content = "the experts" if choice["value"] == "experts" else "one adapter"
        yield f"The bundle has {content}, because {choice['reason']}."


def ship_choice(results: RunResults) -> Row | None:
    """What `train` put into the bundle, if it had the choice."""
    choices = results.rows("summary_choices")
    return next((row for row in choices if row["setting"] == "ship" and row["chosen"]), None)


def _rival_name(rival: str, answers: Answers, routed: Row) -> str:
    """With its regime, if it adapts other blocks than the routed system does."""
    regime = next(iter(answers.values()))["regime"]
    same = regime in (None, routed["regime"]) or rival in ("single_adapter", "previous")
    return RIVALS[rival] + ("" if same else f" ({regime})")


def _gap_closed(single: Comparison, oracle: Comparison) -> Iterator[str]:
    if oracle.old > single.old:
        share = (single.new - single.old) / (oracle.old - single.old)
        yield f"It closes {share:.0%} of the gap between the best single adapter and the oracle."
