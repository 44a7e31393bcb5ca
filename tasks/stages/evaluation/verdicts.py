"""Ask the judge whether each of a system's answers is correct."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Self

from router_core.data.sample import Split
from router_core.endpoint.requests import Request, count_failures
from router_core.evaluation.judge import is_judged, judge_request
from router_core.settings import AddedLater
from storage.tables import write_table
from storage.workspace import Workspace
from tasks.engine.step import BatchedStep
from tasks.stages.data.samples import Limit, Samples
from tasks.stages.endpoint import EndpointStep, write_failures
from tasks.stages.evaluation.answers import ByExpert, load_answers


@dataclass(frozen=True)
class Verdicts(BatchedStep, EndpointStep):
    stage = "verdicts"
    version = 1
    role = "judge"

    samples: Samples
    answers: ByExpert
    seed: int
    name: str = field(compare=False)
    split: Split = "test"
    limit: Annotated[Limit, AddedLater(None)] = None

    @property
    def label(self) -> str:
        return f"judge {self.name}"

    @property
    def batch(self) -> str:
        """All systems form one batch, so the judge starts once and sees each distinct answer once."""
        return f"{self.stage} {self.split} {self.limit}"

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        first = outs[0][0]
        samples = [s for s in first.samples.of_split(workspace, first.split, first.limit) if is_judged(s)]
        requests: list[Request] = []
        for step, _ in outs:
            given = load_answers(step.answers, workspace)
            requests += [judge_request(s, given[s.sample_id]["answer"], step.seed) for s in samples]
        with first.connect(workspace) as judge:
            outcomes = iter(judge.ask(requests))
        for _, out in outs:
            own = list(islice(outcomes, len(samples)))
            rows = (
                {
                    "sample_id": sample.sample_id,
                    "score": None if outcome.failure else float(outcome.value["correct"]),
                    "failure": outcome.failure,
                    "reason": outcome.detail if outcome.failure else outcome.value["reason"],
                }
                for sample, outcome in zip(samples, own, strict=True)
            )
            write_table(out, "verdicts", rows)
            write_failures(out, count_failures(own))


def check_judge(verdicts: Iterable[Verdicts | None], workspace: Workspace) -> None:
    """Send the judge one request now. Otherwise a wrong URL would show only after training."""
    needed = next((step for step in verdicts if step and not step.artifact(workspace).exists()), None)
    if needed and needed.endpoint.url:
        with needed.connect(workspace) as judge:
            judge.check()
