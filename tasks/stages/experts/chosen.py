"""The one of several adapters that a choice has picked."""

from dataclasses import dataclass, field
from pathlib import Path

from storage.adapters import refer_to
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.partition.choices import Choice
from tasks.stages.trunk import FullAdapter


@dataclass(frozen=True)
class ChosenAdapter(Step):
    """It is a step, so that the keys of later steps are known before the choice is made."""

    stage = "chosen"
    version = 1

    candidates: dict[str, FullAdapter]
    choice: Choice | None
    """None if there is only one candidate."""
    name: str = field(compare=False)

    @property
    def label(self) -> str:
        return f"pick {self.name}"

    @property
    def rank(self) -> int:
        return max(candidate.rank for candidate in self.candidates.values())

    def value(self, workspace: Workspace) -> str:
        """The chosen one's key in `candidates`."""
        return self.choice.load(workspace)["value"] if self.choice else next(iter(self.candidates))

    def build(self, workspace: Workspace, out: Path) -> None:
        refer_to(self.candidates[self.value(workspace)].artifact(workspace), out)
