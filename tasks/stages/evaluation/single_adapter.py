"""Whether the experts beat the baseline that a user would train instead: one LoRA on all blocks."""

from dataclasses import dataclass, replace

from router_core.evaluation.selection import choose_what_to_ship
from router_core.partition.selection import Candidate
from storage.workspace import Workspace
from tasks.stages.evaluation.evaluator import Evaluator
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.systems import System
from tasks.stages.partition.choices import Choice

MAX_VALIDATION_QUESTIONS = 1000


@dataclass(frozen=True)
class ShipChoice(Choice):
    setting = "ship"

    experts: Scores
    single: Scores

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        experts, single = self.experts, self.single
        units = {row.sample_id: row.unit for row in experts.samples.of_split(workspace, "validation")}
        return choose_what_to_ship(experts.by_row(workspace), single.by_row(workspace), units, experts.seed)


def choose_to_ship(routed: System, single: System, evaluate: Evaluator) -> ShipChoice:
    systems = [
        replace(system, name=f"{system.name} validation", split="validation", limit=MAX_VALIDATION_QUESTIONS)
        for system in (routed, single)
    ]
    return ShipChoice(*(scores for scores, _ in evaluate(systems)))
