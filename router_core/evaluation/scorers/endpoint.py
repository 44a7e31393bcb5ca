"""Score a function call by its name."""

from router_core.data.calls import called_endpoints
from router_core.data.sample import Sample


def endpoint_match(sample: Sample, answer: str) -> float:
    """1 if the answer calls the same functions as the gold answer. Arguments do not count."""
    return float(called_endpoints(answer) == called_endpoints(sample.answer))
