"""`make pool` on free ports, and what Prefect's API says about its runs."""

import sqlite3
import sys
import uuid
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from subprocess import Popen

import httpx
import psutil
from services import family, free_port, prefect_home, running, until


@dataclass
class Pool:
    process: Popen
    folder: Path
    url: str
    reports_url: str
    api: httpx.Client

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def post(self, path, **body):
        response = self.api.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def wait(self, check):
        def alive_and_done():
            assert self.process.poll() is None, self.log
            return check()

        return until(alive_and_done, 900, pause=0.5)

    def deployment(self, name):
        return self.api.get(f"/deployments/name/{name}").json()

    def start(self, deployment, **options):
        """As a person does. Returns the run's id."""
        return self.post(f"/deployments/{self.deployment(deployment)['id']}/create_flow_run", **options)["id"]

    def start_next_scheduled(self, deployment):
        """Bring forward the next run that Prefect's scheduler has made. Returns its id."""
        wanted = {
            "deployment_id": {"any_": [self.deployment(deployment)["id"]]},
            "expected_start_time": {"after_": (now := datetime.now(UTC).isoformat())},
            "state": {"type": {"any_": ["SCHEDULED"]}},
        }
        run = self.wait(
            lambda: self.post("/flow_runs/filter", flow_runs=wanted, sort="EXPECTED_START_TIME_ASC")
        )
        due = {"type": "SCHEDULED", "state_details": {"scheduled_time": now}}
        self.post(f"/flow_runs/{run[0]['id']}/set_state", state=due, force=True)
        return run[0]["id"]

    def stored_state(self, run_id):
        """From the server's database, for when the server has stopped."""
        with closing(sqlite3.connect(self.folder / "home/prefect.db")) as database:
            return database.execute("SELECT state_type FROM flow_run WHERE id = ?", [run_id]).fetchone()[0]

    def ended(self, run_id):
        """The run with its `log`, `tasks` and `artifacts`, once its process has ended too."""
        own = {"flow_runs": {"id": {"any_": [run_id]}}}

        def read():
            return self.api.get(f"/flow_runs/{run_id}").json()

        def executes_it(process):
            with suppress(psutil.Error):
                return uuid.UUID(run_id) == uuid.UUID(process.environ().get("PREFECT__FLOW_RUN_ID", "0" * 32))

        def log():
            entries, wanted = [], {"flow_run_id": {"any_": [run_id]}}
            while more := self.post("/logs/filter", logs=wanted, offset=len(entries)):
                entries += more
            return "\n".join(entry["message"] for entry in entries)

        self.wait(lambda: read()["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"))
        assert read()["state_type"] in ("COMPLETED", "FAILED"), self.log
        self.wait(lambda: not any(map(executes_it, family(self.process))))
        return read() | {
            "log": log(),
            "tasks": [task["name"] for task in self.post("/task_runs/filter", **own)],
            "artifacts": {found["key"]: found for found in self.post("/artifacts/filter", **own)},
        }


@contextmanager
def started_pool(folder):
    """`folder` has the prefect.yaml."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    reports_url = f"http://127.0.0.1:{(report_port := free_port())}"
    environment = {"PREFECT_HOME": prefect_home(folder / "home"), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = [sys.executable, "-m", "flows.pool", f"--port={port}", f"--report-port={report_port}"]
    with (
        running(command, folder / "log", environment, cwd=folder) as process,
        httpx.Client(base_url=f"{url}/api", timeout=60) as api,
    ):
        pool = Pool(process, folder, url, reports_url, api)
        pool.wait(lambda: "The Prefect UI is at" in pool.log)
        yield pool
