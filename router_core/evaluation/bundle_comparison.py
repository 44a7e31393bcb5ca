"""Run two bundles on the same samples: their paired scores, and the routes that differ."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.data.known_rows import prompt_part, row_hash
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.evaluation.bundle_scores import ScoredRow, score_rows
from router_core.evaluation.comparison import Comparison, Pair
from router_core.extensions import Extension
from router_core.inference.request import Route
from router_core.inference.router import Router

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BundleComparison:
    overall: Comparison
    """Over all scored rows, whichever scorer each one has."""
    scores: list[dict[str, Any]]
    """For each scorer: `overall`, and each of the new bundle's experts."""
    prompts: int
    moved: list[dict[str, Any]]

    @classmethod
    def of(
        cls,
        old: Bundle,
        new: Bundle,
        load: Callable[[Bundle], Router],
        samples: Sequence[Sample],
        scorer: Extension | None,
        all_rows: bool,
    ) -> Self:
        """Every sample is routed. Unless `all_rows`, only those that neither bundle trained on are scored."""
        held_out = samples if all_rows else _held_out(samples, [old, new])

        def run(bundle: Bundle) -> tuple[list[Route], list[ScoredRow]]:
            router = load(bundle)  # one at a time, because the device may hold only one model
            return router.route(samples), list(score_rows(router, held_out, scorer))

        (old_routes, old_rows), (new_routes, new_rows) = run(old), run(new)
        groups = defaultdict(list)
        pairs = [Pair(a.score, b.score, b.unit) for a, b in zip(old_rows, new_rows, strict=True)]
        for row, pair in zip(new_rows, pairs, strict=True):
            for expert in ("", row.route.expert):
                groups[row.scorer, expert].append(pair)
        scores = [
            {"scorer": name, "expert": expert or "overall", **vars(Comparison.of(own))}
            for (name, expert), own in sorted(groups.items())
        ]
        moves = Counter(
            (before.expert, after.expert)
            for before, after in zip(old_routes, new_routes, strict=True)
            if before.expert in new.manifest.routing.dropped
            or new.manifest.resolve(before.expert) != after.expert_id
        )
        moved = [{"from": a, "to": b, "prompts": count} for (a, b), count in moves.most_common()]
        return cls(Comparison.of(pairs), scores, len(samples), moved)


def _held_out(samples: Sequence[Sample], bundles: Sequence[Bundle]) -> list[Sample]:
    trained: set[str] = set()
    for bundle in bundles:
        if ledger := Ledger.read(bundle):
            trained |= ledger.trained_prompts
        else:
            logger.warning("%s does not list its training rows, so it may be scored on some.", bundle.folder)
    kept = [sample for sample in samples if prompt_part(row_hash(sample)) not in trained]
    if not kept:
        raise InputError(
            "Every row of the file is a training row of one of the bundles. Give other rows, or add "
            "--all-rows to score these."
        )
    if left_out := len(samples) - len(kept):
        logger.info(
            "%d rows are not scored, because a bundle trained on them. --all-rows scores them.", left_out
        )
    return kept
