"""Whether the experts beat each baseline on the same test questions, in plain words."""

from collections import defaultdict
from collections.abc import Iterator

from router_core.evaluation.comparison import Comparison, Pair
from router_core.evaluation.scorers import graded_scorers
from storage.report.names import SYSTEMS, Row, in_sentence, measure_title, partition_name, system_name
from storage.warehouse import RunResults

Answers = dict[str, Row]  # by sample id


def verdict(results: RunResults) -> Iterator[str]:
    """One comparison per baseline and scorer. Among several sets of experts, each regime's best is used."""
    seed = results.rows("report_runs")[0]["seed"]
    systems = best_routed(results)
    for best in systems:
        regime = f" in the {best['regime']} regime" if len(systems) > 1 else ""
        if best["among"] > 1:
            yield (
                f"The best of {best['among']} sets of experts{regime} is {system_name(best)} with "
                f"{partition_name(best)}. It was picked on the test questions, so its score is optimistic."
            )
        yield from _against_baselines(system_name(best) + regime, answers_by_system(results, best), seed)
    if choice := ship_choice(results):
        yield f"The bundle has {in_sentence(shipped_system(choice))}, because {choice['reason']}."


def _against_baselines(subject: str, answers: dict[str, Answers], seed: int) -> Iterator[str]:
    rivals = [system for system in answers if system in SYSTEMS and system != "routed"]
    for scorer in sorted({row["scorer"] for row in answers["routed"].values()}):
        routed = {name: row for name, row in answers["routed"].items() if row["scorer"] == scorer}
        found = {rival: pair for rival in rivals if (pair := compare(routed, answers[rival], seed))}
        for rival, pair in found.items():
            yield pair.sentence(subject, _rival_name(rival, answers), measure_title(scorer))
            if rival == "oracle" and (single := found.get("best_single")) and pair.old > single.old:
                share = (single.new - single.old) / (pair.old - single.old)
                yield f"That closes {share:.0%} of the gap between the best single adapter and the oracle."


def _rival_name(rival: str, answers: dict[str, Answers]) -> str:
    """With its regime, if it adapts other blocks than the experts do."""
    theirs, ours = (next(iter(answers[system].values()))["regime"] for system in (rival, "routed"))
    same = theirs in (None, ours) or rival in ("single_adapter", "previous")
    return in_sentence(rival) + ("" if same else f" in the {theirs} regime")


def ship_choice(results: RunResults) -> Row | None:
    """What `train` put into the bundle, if it had the choice."""
    choices = results.rows("summary_choices")
    return next((row for row in choices if row["setting"] == "ship" and row["chosen"]), None)


def shipped_system(choice: Row | None) -> str:
    return "single_adapter" if choice and choice["value"] != "experts" else "routed"


def best_routed(results: RunResults) -> list[Row]:
    """Each regime's best routed system."""
    return results.rows("best_routed", graded_scorers())


def answers_by_system(results: RunResults, routed: Row) -> dict[str, Answers]:
    """The answers of one of `best_routed`, as `routed`, and those of its baselines."""
    systems: dict[str, Answers] = defaultdict(dict)
    for row in results.rows("compared_answers", routed["partition_id"], routed["regime"], routed["layer"]):
        systems[row["system"]][row["sample_id"]] = row
    return dict(systems)


def scored(answers: Answers) -> Answers:
    """Without those that the judge gave no verdict on."""
    return {name: row for name, row in answers.items() if row["score"] is not None}


def compare(ours: Answers, theirs: Answers, seed: int) -> Comparison | None:
    """None if no question has a score on both sides."""
    if not (both := sorted(scored(ours).keys() & scored(theirs).keys())):
        return None
    pairs = [Pair(theirs[name]["score"], ours[name]["score"], ours[name]["unit"]) for name in both]
    return Comparison.of(pairs, seed)
