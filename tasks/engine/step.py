"""A step: the recipe of one artifact. It is small, and its key is known before anything runs."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from router_core.settings import Settings
from storage.artifacts import Artifact
from storage.checkpoints import CheckpointFile
from storage.workspace import Workspace

Weight = Literal["light", "cpu", "gpu"]


@dataclass(frozen=True)
class Step(ABC):
    """Subclasses list their inputs and settings as fields. One with `compare=False` stays out of the key."""

    stage: ClassVar[str]
    version: ClassVar[int]
    """Raise it when the same inputs begin to give another result."""
    ignores: ClassVar[frozenset[str]] = frozenset()
    """Settings that this stage's sections hold for other stages."""
    evictable: ClassVar[bool] = False
    """Whether it is rebuilt only for a step that needs building itself."""
    weight: ClassVar[Weight] = "light"
    """What it needs of a worker. A light step runs in the flow's own process."""
    resumable: ClassVar[bool] = False
    """Whether it keeps a `checkpoint`."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Its name in logs and in the Prefect UI."""

    @abstractmethod
    def build(self, workspace: Workspace, out: Path) -> None:
        """Write the artifact's files into `out`. All inputs are in the workspace."""

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        """Build steps of one `batch` in one task."""
        for step, out in outs:
            step.build(workspace, out)

    def is_final(self, workspace: Workspace) -> bool:
        """Whether its artifact is all that building it again could give."""
        return True

    @property
    def batch(self) -> str:
        """Steps that share this are cheaper to build together."""
        return self.key

    @property
    def needs(self) -> Weight:
        return self.weight

    @property
    def task_group(self) -> str:
        """Batches that share this are built one after another in one task."""
        return self.batch

    @classmethod
    def title(cls, steps: Sequence[Self]) -> str:
        """The name of the task that builds these."""
        return ", ".join(s.label for s in steps[:3]) + (
            f" and {len(steps) - 3} more" if len(steps) > 3 else ""
        )

    def parts(self, workspace: Workspace) -> list["Step"]:
        """Further steps that its artifact lists, and without which it is of no use."""
        return []

    def is_current(self, workspace: Workspace) -> bool:
        """Whether its artifact can stay, given that its inputs are built."""
        # A rebuilt input need not come out the same on a GPU. An adapter must not outlive its cluster.
        artifact = self.artifact(workspace)
        return (
            (artifact.is_intact() if self.size is None else artifact.has_its_sizes())
            and artifact.manifest().get("inputs") == self.input_digests(workspace)
            and self.is_final(workspace)
        )

    @property
    def size(self) -> int | None:
        """In bytes, of an artifact so large that it is checked only when it is read."""
        return None

    def input_digests(self, workspace: Workspace) -> dict[str, str]:
        return {
            needed.key: needed.artifact(workspace).digest() for needed in self.inputs if not needed.evictable
        }

    def checkpoint(self, workspace: Workspace) -> CheckpointFile:
        return CheckpointFile(self.artifact(workspace), _hash(self.input_digests(workspace)))

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "version": self.version,
            "arguments": _describe_fields(self, self.ignores),
        }

    @cached_property
    def key(self) -> str:
        return _hash(self.recipe)

    @cached_property
    def inputs(self) -> list["Step"]:
        return list(_steps_in([getattr(self, field.name) for field in fields(self)]))

    def artifact(self, workspace: Workspace) -> Artifact:
        return Artifact(workspace, self.stage, self.key)


class BatchedStep(Step):
    """A step that overrides `build_together` in place of `build`."""

    def build(self, workspace: Workspace, out: Path) -> None:
        self.build_together(workspace, [(self, out)])


def with_inputs(goals: Iterable[Step]) -> dict[str, Step]:
    """By key, inputs first."""
    steps: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.key not in steps:
            for needed in step.inputs:
                visit(needed)
            steps[step.key] = step

    for goal in goals:
        visit(goal)
    return steps


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _describe_fields(value: Any, ignored: frozenset[str]) -> dict[str, Any]:
    return {
        field.name: _describe(getattr(value, field.name), ignored) for field in fields(value) if field.compare
    }


def _describe(value: Any, ignored: frozenset[str]) -> Any:
    if isinstance(value, Step):
        return f"{value.stage}/{value.key}"
    if isinstance(value, Settings):
        return {name: item for name, item in value.identity().items() if name not in ignored}
    if is_dataclass(value):
        return _describe_fields(value, ignored)
    if isinstance(value, Mapping):
        return {name: _describe(item, ignored) for name, item in value.items()}
    return value


def _steps_in(values: Sequence[Any]) -> Iterator[Step]:
    for value in values:
        if isinstance(value, Step):
            yield value
        elif is_dataclass(value):
            yield from _steps_in([getattr(value, field.name) for field in fields(value)])
        elif isinstance(value, Mapping):
            yield from _steps_in(list(value.values()))
