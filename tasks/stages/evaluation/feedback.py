"""The steps of `adopt`: fit a routing head to the scores of existing adapters, and score that routing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from router_core.partition.feedback import best_single, gains, informative_rows, nearest_centroid
from router_core.partition.selection import Candidate
from storage.tables import read_vectors
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.evaluation.scores import Scores, write_scores
from tasks.stages.partition.choices import Choice
from tasks.stages.partition.head import FitHead

Policy = Literal["routed", "best_single", "nearest_centroid", "oracle"]
# Each adapter's scores on one split, by the adapter's id.
Feedback = dict[str, Scores]


def _matrix(feedback: Feedback, workspace: Workspace) -> tuple[list[str], np.ndarray]:
    """The questions, and their scores [questions, adapters]; NaN for a failed verdict."""
    tables = [scores.load(workspace) for scores in feedback.values()]
    ids = sorted(tables[0])
    rows = [[table[name]["score"] for table in tables] for name in ids]
    return ids, np.array(rows, dtype=float).reshape(len(ids), len(tables))


@dataclass(frozen=True)
class FitHeadToScores(FitHead):
    """Each training question votes for the adapters that answered it better."""

    train: Feedback

    @property
    def label(self) -> str:
        return f"head {self.vectors.name} feedback"

    def votes(self, workspace: Workspace) -> tuple[list[str], Tensor]:
        ids, scores = _matrix(self.train, workspace)
        rows = informative_rows(scores)
        return [ids[row] for row in rows], torch.from_numpy(gains(scores)[rows]).float()

    def fallback(self, workspace: Workspace) -> int:
        """Prompts unlike the training data go to the best single adapter."""
        return best_single(_matrix(self.train, workspace)[1])

    def picks(self, workspace: Workspace, ids: list[str]) -> list[int]:
        routes, fallback = self.load(workspace), self.fallback(workspace)
        return [fallback if (route := routes[name]) is None else route for name in ids]


@dataclass(frozen=True)
class RepresentationChoice(Choice):
    """Adapters may differ by topic, which the Funnel keeps, or by language, which it discards."""

    setting = "representation"

    heads: dict[str, FitHeadToScores]
    validation: Feedback

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        ids, scores = _matrix(self.validation, workspace)
        means = {
            name: float(np.nan_to_num(scores[range(len(ids)), head.picks(workspace, ids)]).mean())
            for name, head in self.heads.items()
        }
        best = max(means, key=means.__getitem__)
        reasons = {True: "it routes to the best answers", False: "it routes to no better answers"}
        return [Candidate(name, mean, name == best, reasons[name == best]) for name, mean in means.items()]


@dataclass(frozen=True)
class PickedScores(Step):
    """Every adapter has answered every test question, so a policy only picks among the answers."""

    stage = "scores"
    version = 1

    policy: Policy
    head: FitHeadToScores
    test: Feedback
    seed: int

    @property
    def label(self) -> str:
        return f"scores {self.policy}"

    def build(self, workspace: Workspace, out: Path) -> None:
        ids, scores = _matrix(self.test, workspace)
        tables = [own.load(workspace) for own in self.test.values()]
        picks = self._picks(workspace, ids, scores)
        samples = [sample for sample in self.head.samples.load(workspace) if sample.split == "test"]
        write_scores(
            out, samples, {i: tables[pick][i] for i, pick in zip(ids, picks, strict=True)}, self.seed
        )

    def _picks(self, workspace: Workspace, ids: list[str], scores: np.ndarray) -> list[int]:
        head = self.head
        match self.policy:
            case "routed":
                return head.picks(workspace, ids)
            case "best_single":
                return [head.fallback(workspace)] * len(ids)
            case "oracle":
                return np.nan_to_num(scores, nan=-1).argmax(axis=1).tolist()
            case "nearest_centroid":
                train, feedback = _matrix(head.train, workspace)
                fitted, vectors = (read_vectors(head.vectors.artifact(workspace), i) for i in (train, ids))
                return nearest_centroid(fitted, feedback, vectors).tolist()
