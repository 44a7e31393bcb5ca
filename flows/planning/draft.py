"""The pipeline before its choices are made, for `plan` and for a run's estimate. Nothing is built."""

from collections.abc import Iterable
from typing import NamedTuple

from flows.pipeline import pipeline
from flows.planning.plan import Plan
from flows.planning.steps import Steps
from router_core.experts.schedule import total_steps
from storage.workspace import Workspace
from tasks.engine.step import Step, with_inputs
from tasks.stages.experts.schedule import LengthChoice
from tasks.stages.partition.choices import Choice


class DraftPipeline(NamedTuple):
    steps: Steps
    choices: list[Choice]
    undecided: list[Choice]
    """For these, the steps assume a typical value."""


def draft_pipeline(plan: Plan, workspace: Workspace, trunk_steps: int | None = None) -> DraftPipeline:
    """`trunk_steps` is the length to assume, if the run has yet to find it."""
    choices: list[Choice] = []
    undecided: list[Choice] = []

    def assume(choice: Choice) -> str | None:
        choices.append(choice)
        if choice.artifact(workspace).is_intact():
            return choice.load(workspace)["value"]
        undecided.append(choice)
        if isinstance(choice, LengthChoice):
            steps = trunk_steps or choice.expected_end(choice.trunk.history(workspace))
            return str(total_steps(steps, choice.share))
        return None

    return DraftPipeline(pipeline(plan, assume), choices, undecided)


def to_build(goals: Iterable[Step], workspace: Workspace) -> dict[str, Step]:
    """An upper bound: if a rebuilt artifact comes out the same, the steps after it stay cached."""
    found: dict[str, Step] = {}
    for key, step in with_inputs(goals).items():
        if step.evictable:
            continue
        stale = any(needed.key in found and not needed.evictable for needed in step.inputs)
        if stale or not (step.artifact(workspace).exists() and step.is_final(workspace)):
            found |= {s.key: s for s in step.inputs if s.evictable and not _is_there(s, workspace)}
            found[key] = step
    return found


def _is_there(step: Step, workspace: Workspace) -> bool:
    return step.artifact(workspace).is_intact() and all(
        part.artifact(workspace).exists() and part.is_final(workspace) for part in step.parts(workspace)
    )
