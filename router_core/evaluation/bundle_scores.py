"""Score a bundle on samples that it has not seen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from router_core.backbone.batching import in_batches
from router_core.data.languages import detect_languages
from router_core.data.sample import Sample
from router_core.data.units import units_of
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.scoring import SourceScorers, score_answer, side_scores
from router_core.extensions import Extension
from router_core.inference.router import Router
from router_core.progress import progress


def evaluate(
    router: Router,
    samples: Sequence[Sample],
    scorer: Extension | None,
    by: Literal["expert", "language"] = "expert",
) -> list[dict[str, Any]]:
    """For each scorer, the mean score and its interval: `overall`, and for each expert or language."""
    automatic = SourceScorers.of(samples)
    languages = detect_languages(samples) if by == "language" else [""] * len(samples)
    scores, units = defaultdict(list), defaultdict(list)
    with progress("evaluate", len(samples), "answer") as bar:
        for batch in in_batches(zip(samples, units_of(samples), languages, strict=True), 128):
            replies = router.generate([sample for sample, _, _ in batch])
            for (sample, unit, language), reply in zip(batch, replies, strict=True):
                answer = reply.text.strip()
                main = score_answer(sample, answer, scorer) if scorer else automatic.score(sample, answer)
                for name, score in (main, *side_scores(sample, answer, main[0])):
                    for group in ("", language or reply.route.expert):
                        scores[name, group].append(score)
                        units[name, group].append(unit)
            bar.update(len(batch))
    return [
        {"scorer": name, by: group or "overall", **asdict(bootstrap_mean(values, units[name, group], seed=0))}
        for (name, group), values in sorted(scores.items())
    ]
