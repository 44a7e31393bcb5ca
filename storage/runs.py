"""The record of each execution, `runs/<run_id>/`. Files are added to it and never changed."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from router_core.errors import InputError
from storage.workspace import Workspace


@dataclass(frozen=True)
class RunRecord:
    workspace: Workspace
    run_id: str

    @classmethod
    def start(cls, workspace: Workspace, name: str, config: dict[str, Any]) -> Self:
        now = datetime.now(UTC)
        record = cls(workspace, f"{now:%Y%m%dT%H%M%S}-{secrets.token_hex(3)}")
        record._add({"run": name, "started": now.isoformat(), "state": "running", "config": config})
        return record

    @classmethod
    def all(cls, workspace: Workspace) -> Iterator[Self]:
        return (cls(workspace, run_id) for run_id in workspace.names_in("runs"))

    def add_artifacts(self, artifacts: Sequence[dict[str, Any]]) -> None:
        """Each is a stage and a key, with the labels under which SQL shows it."""
        self._add({"artifacts": artifacts})

    def end(self, state: str, error: str | None = None) -> None:
        self._add({"ended": datetime.now(UTC).isoformat(), "state": state, "error": error})

    def read(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The execution as it stands now, and its artifacts."""
        run: dict[str, Any] = {"run_id": self.run_id}
        artifacts = []
        for name in self.workspace.names_in(self._folder):
            try:
                event = self.workspace.read_json(f"{self._folder}/{name}")
            except ValueError:
                raise InputError(f"{self.workspace.path(self._folder)}/{name} is damaged.") from None
            artifacts += event.pop("artifacts", [])
            run |= event
        return run, artifacts

    @property
    def _folder(self) -> str:
        return f"runs/{self.run_id}"

    def _add(self, event: dict[str, Any]) -> None:
        number = len(self.workspace.names_in(self._folder))
        self.workspace.write_json(f"{self._folder}/{number:04}.json", event)
