"""Cache keys. A user's cached results must stay valid when our code changes but its results do not.

A key hashes a step's `stage`, its `version` and its fields. No class or module name is part of it, so code
can move freely. For the other changes:

- A new field of a step or of a config section is marked `AddedLater(old_value)`.
- A renamed field of a step is marked `RenamedFrom(old_name)`.
- A field that does not change the result has `compare=False`, or is in its section's `operational`.
- If the same inputs now give a different result, raise the step's `version`.

`tests/release` reruns a released workspace, and fails if any key has changed.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, ClassVar

from router_core.extensions import Extension
from router_core.settings import AddedLater, Settings


@dataclass(frozen=True)
class RenamedFrom:
    """Keeps a field's earlier name in the key: `Annotated[Vectors, RenamedFrom("general")]`."""

    old_name: str


class Keyed:
    """A dataclass whose fields determine one artifact."""

    stage: ClassVar[str]
    """The artifact's folder in the workspace."""
    version: ClassVar[int]
    ignores: ClassVar[frozenset[str]] = frozenset()
    """Settings in this step's config sections that only other stages read."""

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What the key hashes."""
        return {
            "stage": self.stage,
            "version": self.version,
            "arguments": _describe_fields(self, self.ignores),
            **self.key_marks(),
        }

    def key_marks(self) -> dict[str, Any]:
        """Further entries of `identity`, which rebuild some results where `version` would rebuild all."""
        return {}

    @cached_property
    def key(self) -> str:
        return hash_key(self.identity)


def hash_key(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _describe_fields(record: Any, ignored: frozenset[str]) -> dict[str, Any]:
    """A dataclass as plain JSON. Config settings whose name is in `ignored` are left out."""
    described = {}
    for field in fields(record):
        if field.compare:
            marks = getattr(field.type, "__metadata__", ())
            name = next((mark.old_name for mark in marks if isinstance(mark, RenamedFrom)), field.name)
            if AddedLater(value := _describe(getattr(record, field.name), ignored)) not in marks:
                described[name] = value
    return described


def _describe(value: Any, ignored: frozenset[str]) -> Any:
    if isinstance(value, Keyed):
        return f"{value.stage}/{value.key}"
    if isinstance(value, Extension):
        return value.identity
    if isinstance(value, Settings):
        return {name: item for name, item in value.identity().items() if name not in ignored}
    if is_dataclass(value):
        return _describe_fields(value, ignored)
    if isinstance(value, Mapping):
        return {name: _describe(item, ignored) for name, item in value.items()}
    return value
