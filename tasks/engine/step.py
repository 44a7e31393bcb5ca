"""A step: how to build one artifact. It is cheap to create, and its key is known before anything runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from router_core.checkpoints import saved_seconds
from storage.artifacts import Artifact, CheckpointFile
from storage.workspace import Workspace
from tasks.engine.keys import Keyed, hash_key

Weight = Literal["light", "cpu", "gpu", "all_gpus"]
# The values under which SQL shows an artifact's rows, such as its `layer` and `k`.
Columns = dict[str, Any]


@dataclass(frozen=True)
class Step(Keyed, ABC):
    """A subclass lists its input steps and its settings as fields. `keys` says how they form its key."""

    evictable: ClassVar[bool] = False
    """Whether its artifact may be deleted. It is then recomputed only when a later step needs it."""
    weight: ClassVar[Weight] = "light"
    """The kind of worker that it needs. A light step runs in the flow's own process."""
    resumable: ClassVar[bool] = False
    """Whether it writes a `checkpoint` while it runs."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Its name in logs and in the Prefect UI."""

    @abstractmethod
    def build(self, workspace: Workspace, out: Path) -> None:
        """Write the artifact's files into `out`. All inputs are in the workspace."""

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        """Build the steps of one `batch`."""
        for step, out in outs:
            step.build(workspace, out)

    def is_final(self, workspace: Workspace) -> bool:
        """False if building again could add to the artifact, as when a request got no reply."""
        return True

    @property
    def batch(self) -> str:
        """Steps with the same value are cheaper to build together."""
        return self.key

    @property
    def needs(self) -> Weight:
        return self.weight

    @property
    def divisible(self) -> float:
        """Its size beside the other steps of its stage, if a team of workers can share it. Otherwise 0."""
        return 0.0

    @property
    def task_group(self) -> str:
        """Batches with the same value are built one after another, in one Prefect task."""
        return self.batch

    @classmethod
    def title(cls, steps: Sequence[Self]) -> str:
        """The name of the task that builds these steps."""
        more = f" and {len(steps) - 3} more" if len(steps) > 3 else ""
        return ", ".join(step.label for step in steps[:3]) + more

    def parts(self, workspace: Workspace) -> list["Step"]:
        """Further steps that its artifact lists and needs, such as the shards of an index."""
        return []

    def is_current(self, workspace: Workspace) -> bool:
        """Whether its artifact can be reused. Call it after the inputs are built."""
        # On a GPU a rebuilt input can differ from the first one, so the inputs' content is compared too.
        artifact = self.artifact(workspace)
        return (
            (artifact.is_intact() if self.size is None else artifact.has_expected_sizes())
            and artifact.manifest().get("inputs") == self.input_digests(workspace)
            and self.is_final(workspace)
        )

    @property
    def size(self) -> int | None:
        """The size in bytes, if the artifact is so large that its hash is checked only when it is read."""
        return None

    def input_digests(self, workspace: Workspace) -> dict[str, str]:
        return {
            needed.key: needed.artifact(workspace).digest() for needed in self.inputs if not needed.evictable
        }

    def checkpoint(self, workspace: Workspace) -> CheckpointFile:
        return CheckpointFile(self.artifact(workspace), hash_key(self.input_digests(workspace)))

    def earlier_seconds(self, workspace: Workspace) -> float:
        """The time that went into the checkpoint that it goes on from."""
        return saved_seconds(self.checkpoint(workspace)) if self.resumable else 0.0

    @property
    def shares_checkpoint_with(self) -> "Step":
        """That step is locked while this one is built, and `gc` keeps its checkpoint."""
        return self

    @cached_property
    def inputs(self) -> list["Step"]:
        direct = list(_steps_in([getattr(self, field.name) for field in fields(self)]))
        return direct + [passed for step in direct for passed in step.passes_on]

    @property
    def passes_on(self) -> list["Step"]:
        """The content of an evictable step is never compared, so its readers compare these inputs of it."""
        return []

    def artifact(self, workspace: Workspace) -> Artifact:
        return Artifact(workspace, self.stage, self.key)


class BatchedStep(Step):
    """A step that overrides `build_together` instead of `build`."""

    def build(self, workspace: Workspace, out: Path) -> None:
        self.build_together(workspace, [(self, out)])


def with_inputs(goals: Iterable[Step]) -> dict[str, Step]:
    """These steps and all that they depend on, by key. Every step comes after its inputs."""
    steps: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.key not in steps:
            for needed in step.inputs:
                visit(needed)
            steps[step.key] = step

    for goal in goals:
        visit(goal)
    return steps


def _steps_in(values: Sequence[Any]) -> Iterator[Step]:
    for value in values:
        if isinstance(value, Step):
            yield value
        elif is_dataclass(value):
            yield from _steps_in([getattr(value, field.name) for field in fields(value)])
        elif isinstance(value, Mapping):
            yield from _steps_in(list(value.values()))
