"""Work out the profiles of a bundle's experts, from their rows and their scored answers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from router_core.bundle.naming import Clusters, Contrast, functions_of, shared_counts
from router_core.bundle.profile import ExpertProfile, ExpertScore, Profiles, question_digest
from router_core.data.languages import UNKNOWN
from router_core.data.sample import StudySample
from router_core.evaluation.bootstrap import MIN_UNITS
from router_core.evaluation.comparison import Comparison, Pair

TYPICAL, LISTED = 5, 10
ScoredAnswers = Mapping[str, Mapping[str, Any]]  # by sample id: its `expert`, `scorer` and `score`


def typical_first(rows: Sequence[StudySample], vectors: np.ndarray, count: int = 0) -> list[StudySample]:
    """The rows, starting with `count` typical ones, or `TYPICAL` if that is more.

    The first is nearest to the centre. The next ones are from the nearer half, and unlike those before.
    """
    points = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    centrality = points @ points.mean(axis=0)
    _, units = np.unique([row.unit for row in rows], return_inverse=True)
    # Similarities are at most 1, so the penalties for the outer half and for a used unit outweigh them.
    merit = centrality - 4.0 * (centrality < np.median(centrality))
    likeness, order = np.zeros(len(rows)), []
    for _ in range(min(max(count, TYPICAL), len(rows))):
        order.append(best := int((merit - likeness / 2).argmax()))
        likeness = np.maximum(likeness, points @ points[best])
        merit[units == units[best]] -= 8
        merit[best] = -np.inf
    return [rows[row] for row in dict.fromkeys([*order, *range(len(rows))])]


def profile_experts(
    clusters: Clusters,
    scores: Mapping[str, list[ExpertScore]],
    tags: Mapping[str, str | None] | None = None,
    generalists: Sequence[str] = (),
) -> dict[str, ExpertProfile]:
    """Each cluster has its training rows, `typical_first`. The `generalists` learned them all."""
    contrast = Contrast({expert_id: rows for expert_id, rows in clusters.items() if rows})
    profiles = {}
    for expert_id, rows in clusters.items():
        words = contrast.words(expert_id, LISTED) if rows else []
        typical = [*dict.fromkeys(question_digest(row.question) for row in rows[:TYPICAL])]
        profiles[expert_id] = _counted(rows, tags or {}).model_copy(
            update={"words": words, "typical": typical}
        )
    if generalists:
        profiles |= dict.fromkeys(
            generalists, _counted([r for rows in clusters.values() for r in rows], tags or {})
        )
    return {i: profile.model_copy(update={"scores": scores.get(i, [])}) for i, profile in profiles.items()}


def renewed_profiles(
    earlier: Profiles, clusters: Clusters, scores: Mapping[str, list[ExpertScore]], retrained: Collection[str]
) -> dict[str, ExpertProfile]:
    """For the `retrained` experts. Retraining makes no vectors or tags, so `typical` and `tags` stay."""
    generalists = [expert_id for expert_id in retrained if expert_id not in clusters]
    now = profile_experts(clusters, scores, None, generalists) if retrained else {}
    kept = {
        i: earlier.get(i, ExpertProfile(rows=0)).model_dump(include={"typical", "tags"}) for i in retrained
    }
    return {expert_id: now[expert_id].model_copy(update=kept[expert_id]) for expert_id in retrained}


def _counted(rows: Sequence[StudySample], tags: Mapping[str, str | None]) -> ExpertProfile:
    def leading(labels: list[list[Any]]) -> dict[str, int]:
        counts = shared_counts((filter(None, own), row.unit) for own, row in zip(labels, rows, strict=True))
        return dict([*counts.items()][:LISTED])

    shared = shared_counts(([row.language or UNKNOWN], row.unit) for row in rows)
    languages = (row.language if row.language and row.language in shared else UNKNOWN for row in rows)
    return ExpertProfile(
        rows=len(rows),
        languages=dict(Counter(sorted(languages)).most_common()),
        topics=leading([[row.topic] for row in rows]),
        endpoints=leading([functions_of(row) for row in rows]),
        tags=leading([[tags.get(row.sample_id)] for row in rows]),
    )


def score_experts(
    samples: Sequence[StudySample], answers: ScoredAnswers, one_adapter: ScoredAnswers | None = None
) -> dict[str, list[ExpertScore]]:
    """By expert id. A row counts only if it has a score on both sides."""
    groups = defaultdict(list)
    for sample in samples:
        sides = [side.get(sample.sample_id) for side in (answers, one_adapter or answers)]
        if len(scored := [side for side in sides if side and side["score"] is not None]) == 2:
            ours, theirs = scored
            groups[ours["expert"], ours["scorer"]].append((ours["score"], theirs["score"], sample.unit))
    scores = defaultdict(list)
    for (expert_id, scorer), rows in sorted(groups.items()):
        own, other, units = zip(*rows, strict=True)
        values = {"scorer": scorer, "n": len(rows), "score": fmean(own)}
        if one_adapter:
            values["one_adapter"] = fmean(other)
            if len({*units}) >= MIN_UNITS:
                gain = Comparison.of([Pair(b, a, unit) for a, b, unit in rows])
                values |= {"ci_low": gain.ci_low, "ci_high": gain.ci_high}
        scores[expert_id].append(ExpertScore.parse(values))
    return dict(scores)
