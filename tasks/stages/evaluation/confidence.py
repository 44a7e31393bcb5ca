"""Calibrate `answer_confidence` on a system's validation answers, and try it on its test answers."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from router_core.bundle.confidence import MIN_ROWS, PERCENTS, Calibration, Evidence
from router_core.bundle.manifest import CONFIDENCE
from router_core.evaluation.scorers import graded_scorers
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.evaluation.answers import load_answers
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.given_bundle import BundleRoutes
from tasks.stages.partition.head import FitHeadToClusters

_REASON = "reason.txt"


class _Row(NamedTuple):
    sample_id: str
    expert: str
    evidence: Evidence
    far: bool
    right: bool | None
    """None if its scorer gives partial credit."""


@dataclass(frozen=True)
class Confidence(Step):
    stage = "confidence"
    version = 2
    label = "calibrate confidence"

    validation: Scores
    test: Scores
    routes: FitHeadToClusters | BundleRoutes
    experts: tuple[str, ...]

    def build(self, workspace: Workspace, out: Path) -> None:
        validation = self._rows(self.validation, workspace)
        known = [row for row in validation if row.right is not None]
        if len(known) < MIN_ROWS:
            reason = (
                f"only {len(known)} validation answers are scored as right or wrong, and it needs {MIN_ROWS}"
                if known or not validation
                else "the answers are not scored as right or wrong. A judge or an exact scorer would do that"
            )
            (out / _REASON).write_text(reason, encoding="utf-8")
            return
        votes = Counter[str]()
        for row in validation:
            votes[row.expert] += -1 if row.right is None else 1
        experts = [expert for expert in self.experts if votes[expert] >= 0]  # not those that write prose
        evidence, right = [row.evidence for row in known], [bool(row.right) for row in known]
        calibration = Calibration.fit(evidence, right, [row.far for row in known], experts)
        (out / CONFIDENCE).write_bytes(calibration.to_file()[CONFIDENCE])

        test = [r for r in self._rows(self.test, workspace) if r.right is not None and r.expert in experts]
        rows = [
            {
                "sample_id": row.sample_id,
                "probability": math.exp(row.evidence.logprob),
                "answer_confidence": calibration.of(row.evidence),
                "correct": row.right,
                "fallback": row.far,
            }
            for row in test
        ]
        write_table(out, "confidences", rows)
        write_table(out, "coverage", _coverage(calibration, rows) if rows else ())

    def why_not(self, workspace: Workspace) -> str | None:
        """The reason, if it could not be calibrated."""
        artifact = self.artifact(workspace)
        return artifact.verified(_REASON).decode() if _REASON in artifact.manifest()["files"] else None

    def _rows(self, scores: Scores, workspace: Workspace) -> list[_Row]:
        """The answers that an earlier release stored have no log-probability, and are left out."""
        table = "bundle_routes" if isinstance(self.routes, BundleRoutes) else "routes"
        routes = {row["sample_id"]: row for row in read_table(self.routes.artifact(workspace), table)}
        given, scored = load_answers(scores.answers, workspace), scores.load(workspace)
        graded = {
            *graded_scorers(),
            *(r["scorer"] for r in scored.values() if r["score"] not in (0, 1, None)),
        }
        return [
            _Row(
                name,
                row["expert"],
                Evidence(given[name]["logprob"], routes[name]["distance"], routes[name]["confidence"]),
                routes[name]["fallback"],
                None if row["scorer"] in graded else row["score"] == 1,
            )
            for name, row in scored.items()
            if row["score"] is not None and given[name].get("logprob") is not None
        ]


def _coverage(calibration: Calibration, rows: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for percent in PERCENTS:
        threshold = calibration.threshold(percent / 100)
        kept = [r["correct"] for r in rows if not r["fallback"] and r["answer_confidence"] >= threshold]
        yield {
            "target_accuracy": percent / 100,
            "threshold": threshold if math.isfinite(threshold) else None,
            "share": len(kept) / len(rows),
            "accuracy": fmean(kept) if kept else None,
        }
