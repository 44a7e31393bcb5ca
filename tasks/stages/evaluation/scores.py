"""Score each of a system's answers, and average the scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from router_core.data.sample import Split, StudySample
from router_core.endpoint.config import EndpointConfig
from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.comparison import RowScores
from router_core.evaluation.judge import JUDGE
from router_core.evaluation.scorers import graded_scorers
from router_core.evaluation.scoring import SourceScorers, score_answer, side_scores
from router_core.extensions import Extension
from router_core.settings import AddedLater
from router_core.vllm.config import VllmConfig
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Columns, Step
from tasks.stages.data.samples import Limit, Samples
from tasks.stages.evaluation.answers import ByExpert, SystemAnswers, load_answers
from tasks.stages.evaluation.verdicts import Verdicts

OVERALL = "overall"


@dataclass(frozen=True)
class Scores(Step):
    stage = "scores"
    version = 1

    samples: Samples
    answers: ByExpert
    verdicts: Verdicts | None
    seed: int
    name: str = field(compare=False)
    split: Split = "test"
    scorer: Annotated[Extension | None, AddedLater(None)] = None
    limit: Annotated[Limit, AddedLater(None)] = None
    from_data: Annotated[bool, AddedLater(False)] = False
    """Whether each source's gold answers choose its scorers. They do unless there is a `scorer`."""
    structured: Annotated[bool, AddedLater(False)] = False
    """Whether any answer is a sum or a structure. Stored scores without this took those for plain text."""

    @property
    def label(self) -> str:
        return f"scores {self.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        given = load_answers(self.answers, workspace)
        for verdict in read_table(self.verdicts.artifact(workspace), "verdicts") if self.verdicts else ():
            given[verdict["sample_id"]] |= {**verdict, "scorer": JUDGE}
        samples = self.samples.of_split(workspace, self.split, self.limit)
        automatic = _scorers_by_source(self.samples.load(workspace)) if self.from_data else {}
        for sample in samples:
            if "scorer" in (row := given[sample.sample_id]):
                continue
            if self.scorer:
                row["scorer"], row["score"] = score_answer(sample, row["answer"], self.scorer)
            else:
                row["scorer"], row["score"] = automatic[sample.source].score(sample, row["answer"])
        write_scores(out, samples, given, self.seed)

    def by_row(self, workspace: Workspace) -> RowScores:
        return {name: row["score"] for name, row in self.load(workspace).items()}

    def load(self, workspace: Workspace) -> dict[str, dict[str, Any]]:
        """Each question's scored answer."""
        return {row["sample_id"]: row for row in read_table(self.artifact(workspace), "answers")}


def _scorers_by_source(samples: Sequence[StudySample]) -> dict[str, SourceScorers]:
    """From the rows of all splits, so that validation and test answers are scored alike."""
    sources = defaultdict(list)
    for sample in samples:
        sources[sample.source].append(sample)
    return {name: SourceScorers.of(rows) for name, rows in sources.items()}


def score_answers(
    answers: Sequence[SystemAnswers],
    scorer: Extension | None,
    judge: EndpointConfig | None,
    vllm: VllmConfig,
    seed: int,
    structured: bool,
) -> list[tuple[Scores, Columns]]:
    """Each system's scores. If there is a `judge`, it scores all answers except function calls."""
    scores = []
    for system, by_expert in answers:
        samples, name, split, limit = system.samples, system.name, system.split, system.limit
        verdicts = (
            Verdicts(samples, by_expert, seed, name, split, limit, endpoint=judge, vllm=vllm)
            if judge
            else None
        )
        step = Scores(
            samples, by_expert, verdicts, seed, name, split, scorer, limit, scorer is None, structured
        )
        scores.append((step, system.columns))
    return scores


def write_scores(
    out: Path, samples: Sequence[StudySample], scored: dict[str, dict[str, Any]], seed: int
) -> None:
    """Write the scored answers, and their means by source and scorer."""
    groups: dict[tuple[str, str], list[tuple[float | None, str]]] = defaultdict(list)
    right_or_wrong: dict[str, list[tuple[float | None, str]]] = defaultdict(list)
    graded = graded_scorers()
    for sample in samples:
        row = scored[sample.sample_id]
        for scorer, score in (
            (row["scorer"], row["score"]),
            *side_scores(sample, row["answer"], row["scorer"]),
        ):
            for source in (sample.source, OVERALL):
                groups[source, scorer].append((score, sample.unit))
        if row["scorer"] not in graded:
            right_or_wrong[row["scorer"]].append((row["score"], sample.unit))
    if len(right_or_wrong) > 1:  # the paper's average
        groups[OVERALL, "accuracy"] = [answer for own in right_or_wrong.values() for answer in own]
    means = ({"source": s, "scorer": scorer, **_mean(own, seed)} for (s, scorer), own in groups.items())
    write_table(out, "answers", scored.values())
    write_table(out, "scores", means)


def _mean(scored: list[tuple[float | None, str]], seed: int) -> dict[str, Any]:
    """An answer whose verdict failed is left out of the mean, and counted separately."""
    known = [(score, unit) for score, unit in scored if score is not None]
    scores, units = [score for score, _ in known], [unit for _, unit in known]
    estimate = asdict(bootstrap_mean(scores, units, seed)) if known else {"n": 0}
    return estimate | {"failed": len(scored) - len(known)}
