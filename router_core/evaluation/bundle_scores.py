"""Score a bundle on samples that it has not seen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from router_core.backbone.batching import in_batches
from router_core.data.sample import Sample
from router_core.data.splits import units_of
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.scoring import score_answer
from router_core.extensions import Extension
from router_core.inference.router import Router
from router_core.progress import progress


def evaluate(router: Router, samples: Sequence[Sample], scorer: Extension | None) -> list[dict[str, Any]]:
    """For each scorer, the mean score and its interval: `overall`, and for each expert that answered."""
    scores, units = defaultdict(list), defaultdict(list)
    with progress("evaluate", len(samples), "answer") as bar:
        for batch in in_batches(zip(samples, units_of(samples), strict=True), 128):
            for (sample, unit), reply in zip(
                batch, router.generate([sample for sample, _ in batch]), strict=True
            ):
                name, score = score_answer(sample, reply.text.strip(), scorer)
                for expert in ("", reply.route.expert):
                    scores[name, expert].append(score)
                    units[name, expert].append(unit)
            bar.update(len(batch))
    return [
        {
            "scorer": name,
            "expert": expert or "overall",
            **asdict(bootstrap_mean(values, units[name, expert], seed=0)),
        }
        for (name, expert), values in sorted(scores.items())
    ]
