"""A readable title for a cluster. It uses labels only, so that no question's text leaks into it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from router_core.data.calls import called_endpoints
from router_core.data.sample import StudySample


def cluster_title(samples: Sequence[StudySample], tags: Mapping[str, str | None]) -> str:
    """The most common topic, or else endpoint, tag or source. A second is added if half as common."""
    topics = [sample.topic for sample in samples if sample.topic]
    endpoints = [name for s in samples if s.format == "call" for name in called_endpoints(s.answer)]
    tagged = [tag for sample in samples if (tag := tags.get(sample.sample_id))]
    labels = next(
        found
        for found in (topics, endpoints, tagged, [s.source for s in samples])
        if 2 * len(found) >= len(samples)
    )
    leading = Counter(sorted(labels)).most_common(2)
    return " ".join(label for label, count in leading if 2 * count >= leading[0][1])
