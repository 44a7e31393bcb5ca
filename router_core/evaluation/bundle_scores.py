"""Score a bundle on samples that it has not seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from router_core.backbone.batching import in_batches
from router_core.data.languages import detect_languages
from router_core.data.sample import Sample
from router_core.data.units import units_of
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.scoring import SourceScorers, score_answer, side_scores
from router_core.extensions import Extension
from router_core.inference.request import Route
from router_core.inference.router import Router
from router_core.progress import progress


@dataclass(frozen=True)
class ScoredRow:
    """A bundle's answer to one sample."""

    sample: Sample
    unit: str
    """Linked rows, such as the turns of one chat, share a unit. Intervals resample whole units."""
    route: Route
    answer: str
    answer_confidence: float | None
    scorer: str
    score: float


def score_rows(
    router: Router, samples: Sequence[Sample], scorer: Extension | None = None
) -> Iterator[ScoredRow]:
    """One result per sample, in their order. Without a `scorer`, the gold answers choose one."""
    automatic = SourceScorers.of(samples)
    with progress("evaluate", len(samples), "answer") as bar:
        for batch in in_batches(zip(samples, units_of(samples), strict=True), 128):
            replies = router.generate([sample for sample, _ in batch])
            for (sample, unit), reply in zip(batch, replies, strict=True):
                answer = reply.text.strip()
                score = score_answer(sample, answer, scorer) if scorer else automatic.score(sample, answer)
                yield ScoredRow(sample, unit, reply.route, answer, reply.answer_confidence, *score)
            bar.update(len(batch))


def mean_scores(
    rows: Sequence[ScoredRow], by: Literal["expert", "language"] = "expert"
) -> list[dict[str, Any]]:
    """For each scorer, the mean score and its interval: `overall`, and for each expert or language."""
    groups = (
        detect_languages([row.sample for row in rows])
        if by == "language"
        else [row.route.expert for row in rows]
    )
    scores, units = defaultdict(list), defaultdict(list)
    for row, own in zip(rows, groups, strict=True):
        for name, score in ((row.scorer, row.score), *side_scores(row.sample, row.answer, row.scorer)):
            for group in ("", own):
                scores[name, group].append(score)
                units[name, group].append(row.unit)
    return [
        {"scorer": name, by: group or "overall", **asdict(bootstrap_mean(values, units[name, group], seed=0))}
        for (name, group), values in sorted(scores.items())
    ]


def evaluate(
    router: Router,
    samples: Sequence[Sample],
    scorer: Extension | None,
    by: Literal["expert", "language"] = "expert",
) -> list[dict[str, Any]]:
    """Answer and score the samples, and return `mean_scores`."""
    return mean_scores(list(score_rows(router, samples, scorer)), by)


def row_records(rows: Sequence[ScoredRow]) -> Iterator[dict[str, Any]]:
    """The lines of `evaluate --rows`."""
    for row, language in zip(rows, detect_languages([row.sample for row in rows]), strict=True):
        sample = row.sample
        context = {"choices": sample.choices, "history": sample.history, "tool_turns": sample.tool_turns}
        yield {
            "id": sample.id,
            "question": sample.question,
            **{name: value for name, value in context.items() if value},
            "gold": sample.answer,
            "language": language,
            **row.route.as_json(),
            "answer": row.answer,
            "answer_confidence": row.answer_confidence,
            "scorer": row.scorer,
            "score": row.score,
        }
