"""The record of each execution, `runs/<run_id>/`. Files are added to it and never changed."""

import logging
import platform
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from typing import Any, Self

from storage.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recorded:
    run: dict[str, Any]
    artifacts: list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    needs: list[str]


@cache
def _packages() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        found.name.lower(): found.version for found in distributions()
    }


@dataclass(frozen=True)
class RunRecord:
    workspace: Workspace
    run_id: str

    @classmethod
    def new(cls, workspace: Workspace) -> Self:
        return cls(workspace, f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}")

    def start(self, flow: str, name: str, config: dict[str, Any]) -> None:
        about = {"run": name, "flow": flow, "started": datetime.now(UTC).isoformat(), "state": "running"}
        self._add(about | {"config": config, "packages": _packages()})

    def expect(self, needs: Sequence[str], config: dict[str, Any] | None) -> None:
        """`needs` has artifacts that it will use, as `stage/key`, which keeps them from `gc`."""
        self._add({"needs": needs} | ({"config": config} if config else {}))

    @classmethod
    def read_all(cls, workspace: Workspace) -> Iterator[Recorded]:
        """Each execution as it stands now."""
        for run_id in workspace.names_in("runs"):
            folder = cls(workspace, run_id)._folder
            events = []
            for name in workspace.names_in(folder):
                try:
                    events.append(workspace.read_json(f"{folder}/{name}"))
                except ValueError:
                    logger.warning("%s is damaged, and left out.", workspace.path(f"{folder}/{name}"))
            lists = {
                name: [item for event in events for item in event.pop(name, [])]
                for name in ("artifacts", "tasks", "needs")
            }
            run = {name: value for event in events for name, value in event.items()}
            if "run" in run:
                yield Recorded(run | {"run_id": run_id}, **lists)

    @classmethod
    def latest(cls, workspace: Workspace) -> list[Recorded]:
        """Of each name and flow."""
        ordered = sorted(cls.read_all(workspace), key=lambda found: found.run["started"])
        return list({(found.run["run"], found.run["flow"]): found for found in ordered}.values())

    def add_artifacts(self, artifacts: Sequence[dict[str, Any]], tasks: Sequence[dict[str, Any]]) -> None:
        """Each is a stage and a key, with the labels under which SQL shows it; `tasks` has what they cost."""
        self._add({"artifacts": artifacts, "tasks": tasks})

    def end(self, state: str, error: str | None = None) -> None:
        self._add({"ended": datetime.now(UTC).isoformat(), "state": state, "error": error})

    @property
    def _folder(self) -> str:
        return f"runs/{self.run_id}"

    def _add(self, event: dict[str, Any]) -> None:
        number = len(self.workspace.names_in(self._folder))
        self.workspace.write_json(f"{self._folder}/{number:04}.json", event)
