"""Whether the experts beat the baseline that a user would train instead: one LoRA on all blocks."""

from dataclasses import dataclass

from router_core.evaluation.selection import choose_what_to_ship
from router_core.partition.selection import Candidate
from storage.workspace import Workspace
from tasks.stages.evaluation.evaluator import Evaluator
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.systems import System
from tasks.stages.partition.choices import Choice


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
    return ShipChoice(*(scores for scores, _ in evaluate([routed.on_validation, single.on_validation])))
