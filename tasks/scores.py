"""One system's answers to scores."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from router_core.evaluation.bootstrap import bootstrap_mean
from router_core.evaluation.scoring import score_answer
from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.answers import Answers, MajorityAnswers
from tasks.samples import Samples
from tasks.step import Step

OVERALL = "overall"


@dataclass(frozen=True)
class Scores(Step):
    stage = "scores"
    version = 1

    samples: Samples
    answers: dict[str, Answers | MajorityAnswers]
    """By expert."""
    seed: int
    name: str = field(compare=False)

    @property
    def label(self) -> str:
        return f"scores {self.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        given = {
            row["sample_id"]: {"expert": expert, **row}
            for expert, answers in self.answers.items()
            for row in read_table(answers.artifact(workspace), "generated")
        }
        scores, units = defaultdict(list), defaultdict(list)
        for sample in self.samples.load(workspace):
            if sample.split == "test":
                row = given[sample.sample_id]
                row["scorer"], row["score"] = score_answer(sample, row["answer"])
                for source in (sample.source, OVERALL):
                    scores[source, row["scorer"]].append(row["score"])
                    units[source, row["scorer"]].append(sample.unit)
        write_table(out, "answers", given.values())
        means = (
            {
                "source": source,
                "scorer": scorer,
                **asdict(bootstrap_mean(values, units[source, scorer], self.seed)),
            }
            for (source, scorer), values in scores.items()
        )
        write_table(out, "scores", means)
