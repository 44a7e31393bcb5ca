"""The record of each execution, `runs/<run_id>/`. Files are added to it and never changed."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from storage.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecord:
    workspace: Workspace
    run_id: str

    @classmethod
    def start(cls, workspace: Workspace, flow: str, name: str, config: dict[str, Any]) -> Self:
        now = datetime.now(UTC)
        record = cls(workspace, f"{now:%Y%m%dT%H%M%S}-{secrets.token_hex(3)}")
        record._add(
            {"run": name, "flow": flow, "started": now.isoformat(), "state": "running", "config": config}
        )
        return record

    @classmethod
    def read_all(cls, workspace: Workspace) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
        """Each execution as it stands now, with its artifacts."""
        for run_id in workspace.names_in("runs"):
            folder = cls(workspace, run_id)._folder
            try:
                events = [workspace.read_json(f"{folder}/{name}") for name in workspace.names_in(folder)]
            except ValueError:
                logger.warning("%s is damaged, so that execution is left out.", workspace.path(folder))
                continue
            artifacts = [artifact for event in events for artifact in event.pop("artifacts", [])]
            run = {name: value for event in events for name, value in event.items()}
            if "run" in run:
                yield run | {"run_id": run_id}, artifacts

    def add_artifacts(self, artifacts: Sequence[dict[str, Any]]) -> None:
        """Each is a stage and a key, with the labels under which SQL shows it."""
        self._add({"artifacts": artifacts})

    def end(self, state: str, error: str | None = None) -> None:
        self._add({"ended": datetime.now(UTC).isoformat(), "state": state, "error": error})

    @property
    def _folder(self) -> str:
        return f"runs/{self.run_id}"

    def _add(self, event: dict[str, Any]) -> None:
        number = len(self.workspace.names_in(self._folder))
        self.workspace.write_json(f"{self._folder}/{number:04}.json", event)
