"""A step: the recipe of one artifact. It is small, and its key is known before anything runs."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from router_core.settings import Settings
from storage.artifacts import Artifact
from storage.workspace import Workspace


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

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "version": self.version,
            "arguments": _describe_fields(self, self.ignores),
        }

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.recipe, sort_keys=True).encode()).hexdigest()[:24]

    @cached_property
    def inputs(self) -> list["Step"]:
        return list(_steps_in([getattr(self, field.name) for field in fields(self)]))

    def artifact(self, workspace: Workspace) -> Artifact:
        return Artifact(workspace, self.stage, self.key)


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
