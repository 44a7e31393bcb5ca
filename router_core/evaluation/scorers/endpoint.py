"""Score function calls by their names."""

from router_core.data.sample import Sample
from router_core.evaluation.scorers.call import wanted_and_made


def endpoint_match(sample: Sample, answer: str) -> float:
    """1 if the answer calls the gold answer's functions, in any order, and no other."""
    wanted, made = (sorted(call.name for call in calls) for calls in wanted_and_made(sample, answer))
    return float(wanted == made)
