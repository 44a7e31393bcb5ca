"""What it took to train a system: optimiser steps, and seconds on whichever machine built each artifact."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from storage.tables import read_table, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step, with_inputs
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.schedule import RateChoice
from tasks.stages.partition.choices import Choice
from tasks.stages.trunk import Trunk

_ROUTER_STAGES = {
    "finder",
    "states",
    "targets",
    "funnel",
    "pooler",
    "vectors",
    "reduced",
    "partition",
    "head",
}


@dataclass(frozen=True)
class Compute(Step):
    """Answering and scoring are left out: they measure a system, and do not train it."""

    stage = "compute"
    version = 1

    scores: Scores
    choices: dict[str, Choice]
    """Those of the trunk's rate and length."""

    @property
    def label(self) -> str:
        return f"compute {self.scores.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        steps = with_inputs([self.scores]).values()
        parts: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            if step.stage in _ROUTER_STAGES:
                parts["router"] += [
                    step,
                    *(step.parts(workspace) if step.artifact(workspace).exists() else ()),
                ]
            elif step.stage == "adapter":
                parts["trunk" if isinstance(step, Trunk) else "adapters"].append(step)
        for choice in self.choices.values():  # that of the length is within the trunk's time
            if "trunk" in parts and isinstance(choice, RateChoice):
                parts["rate search"].append(choice)
        write_table(out, "compute", ({"part": name, **_sums(own, workspace)} for name, own in parts.items()))


def _sums(steps: list[Step], workspace: Workspace) -> dict[str, float | None]:
    """The time is unknown if an artifact has been deleted, or was built by a release that recorded none."""
    artifacts = [step.artifact(workspace) for step in steps]
    seconds = [artifact.manifest().get("seconds") if artifact.exists() else None for artifact in artifacts]
    lengths = [read_table(a, "adapters")[0]["steps"] for a in artifacts if a.stage == "adapter"]
    lengths += [len(step.settings) * step.steps for step in steps if isinstance(step, RateChoice)]
    return {
        "steps": sum(lengths) if lengths else None,
        "seconds": None if None in seconds else sum(filter(None, seconds)),
    }
