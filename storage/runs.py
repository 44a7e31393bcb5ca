"""The record of each run, in `runs/<run_id>/`. Files are added to it and never changed.

A run is identified by its id. Its name is a label that many runs can share.
"""

import logging
import platform
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Self

from router_core.errors import InputError, suggest
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

_RUN_ID = re.compile(r"\d{8}T\d{6}-[0-9a-f]{6}")


@dataclass(frozen=True)
class RecordedRun:
    """A record's files, merged."""

    run: dict[str, Any]
    artifacts: list[dict[str, Any]]
    tasks: list[dict[str, Any]]
    needs: list[str]
    written: list[dict[str, Any]]
    notes: list[dict[str, Any]]
    """What the run found or decided that no table shows. Each has a `kind` and a `text`."""
    title: str | None = None
    """The name that it was given in the Prefect UI."""

    @property
    def is_full(self) -> bool:
        """Whether it set out to score answers, and not to stop at the partition."""
        return any(name.startswith("scores/") for name in self.needs)

    @property
    def stands_apart(self) -> bool:
        """Whether it stays current beside a later run with the same name and another bundle.

        That is not so once its bundle has been deleted, or if the record is too old to name the bundle.
        """
        bundle = self.run.get("bundle")
        deleted = bundle and self.run["state"] == "completed" and not Path(bundle).exists()
        return "bundle" in self.run and not deleted


@cache
def installed_packages() -> dict[str, str]:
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

    def start(
        self, flow: str, name: str, config: dict[str, Any], bundle: str | None, title: str | None = None
    ) -> None:
        """`bundle` is the folder that the run writes its bundle to, if it writes one."""
        about = {"run": name, "flow": flow, "started": datetime.now(UTC).isoformat(), "state": "running"}
        about |= {"title": title} if title else {}
        self._add(about | {"bundle": bundle, "config": config, "packages": installed_packages()})

    def expect(self, needs: Sequence[str], config: dict[str, Any] | None) -> None:
        """`needs` lists the artifacts that the run will use, as `stage/key`. `gc` keeps them."""
        self._add({"needs": needs} | ({"config": config} if config else {}))

    def read(self) -> RecordedRun | None:
        """The run as it stands now. None if its first file is missing or damaged."""
        workspace, events = self.workspace, []
        for name in workspace.names_in(self._folder):
            try:
                events.append(workspace.read_json(f"{self._folder}/{name}"))
            except ValueError:
                logger.warning("%s is damaged, and left out.", workspace.path(f"{self._folder}/{name}"))
        lists = {
            name: [item for event in events for item in event.pop(name, [])]
            for name in ("artifacts", "tasks", "needs", "written", "notes")
        }
        run = {name: value for event in events for name, value in event.items()}
        title = run.pop("title", None)
        return RecordedRun(run | {"run_id": self.run_id}, **lists, title=title) if "run" in run else None

    def add_artifacts(self, artifacts: Sequence[dict[str, Any]], tasks: Sequence[dict[str, Any]]) -> None:
        """Each artifact is a stage, a key and its SQL columns. `tasks` has the time and memory they took."""
        self._add({"artifacts": artifacts, "tasks": tasks})

    def add_written(self, about: dict[str, Any]) -> None:
        """What identifies the bundle that the run wrote."""
        self._add({"written": [about]})

    def add_note(self, kind: str, text: str) -> None:
        self._add({"notes": [{"kind": kind, "text": text}]})

    def end(self, state: str, error: str | None = None) -> None:
        self._add({"ended": datetime.now(UTC).isoformat(), "state": state, "error": error})

    @property
    def _folder(self) -> str:
        return f"runs/{self.run_id}"

    def _add(self, event: dict[str, Any]) -> None:
        number = len(self.workspace.names_in(self._folder))
        self.workspace.write_json(f"{self._folder}/{number:04}.json", event)


def run_ids(workspace: Workspace) -> list[str]:
    """Any other name in `runs/` is the user's."""
    return [name for name in workspace.names_in("runs") if _RUN_ID.fullmatch(name)]


def all_runs(workspace: Workspace) -> list[RecordedRun]:
    """The oldest first."""
    runs = (RunRecord(workspace, run_id).read() for run_id in run_ids(workspace))
    return sorted(filter(None, runs), key=lambda found: found.run["started"])


def find_study(workspace: Workspace, name_or_id: str | None, full: bool = False) -> RecordedRun:
    """The study with this id, or the latest with this name. Without either, there must be only one name.

    With `full`, one that stopped at the partition does not hide an earlier one.
    """
    studies = [found for found in all_runs(workspace) if found.run["flow"] == "study"]
    studies.sort(key=lambda found: full and found.is_full)
    by_name = {found.run["run"]: found for found in studies}
    if not by_name:
        raise InputError("The workspace holds no study.")
    if name_or_id is None:
        if len(by_name) > 1:
            raise InputError(f"The workspace holds several runs. Name one with --run: {', '.join(by_name)}.")
        return studies[-1]
    known = by_name | {found.run["run_id"]: found for found in studies}
    if name_or_id not in known:
        raise InputError(f"The workspace has no run {name_or_id!r}. {suggest(name_or_id, by_name)}")
    return known[name_or_id]
