"""Two systems' scores on the same test questions."""

from collections import defaultdict

from router_core.evaluation.comparison import Comparison, Pair
from router_core.evaluation.scorers import graded_scorers
from storage.report.names import Row
from storage.warehouse import RunResults

Answers = dict[str, Row]  # by sample id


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
