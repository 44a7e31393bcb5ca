"""Start a local Prefect server, the work pool, the deployments in ./prefect.yaml, and one worker."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
import psutil
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Crashed
from prefect.variables import Variable

from flows.runtime.report_links import VARIABLE, serving_reports
from router_core.processes import OWNER, process_group

Deployments = dict[str, dict[str, Any]]  # by `flow/name`

POOL = "gpu"
_PREFECT = [sys.executable, "-m", "prefect"]
_RUN_ID = "PREFECT__FLOW_RUN_ID"
_GRACE_SECONDS = 20  # a busy worker can miss its signal
_EDITABLE = {
    *("description", "tags", "paused", "job_variables", "enforce_parameter_schema"),
    *("work_pool_name", "work_queue_name", "concurrency_options"),
}


def main() -> None:
    options = _options()
    if not Path("prefect.yaml").is_file():
        sys.exit("Error: there is no prefect.yaml in this folder.")
    url = f"http://127.0.0.1:{options.port}"
    os.environ["PREFECT_API_URL"] = f"{url}/api"
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ[OWNER] = str(os.getpid())
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        command = [sys.executable, "-m", "flows.runtime.server_process", str(options.port)]
        server = stack.enter_context(process_group(command, _GRACE_SECONDS))
        while not _is_up(url):
            if server.poll() is not None:
                sys.exit("Error: the Prefect server did not start.")
            time.sleep(0.5)
        stack.enter_context(temporary_settings({PREFECT_API_URL: f"{url}/api"}))
        client = stack.enter_context(get_client(sync_client=True))
        _serve_reports(stack, client, options.report_port or options.port + 10)
        if not any(pool.name == POOL for pool in client.read_work_pools()):
            _run("work-pool", "create", POOL, "--type", "process")
        if not options.keep_deployments:
            _deploy(client)
        with _running("worker", "start", "--pool", POOL, "--limit", "1") as worker:  # a run takes all devices
            print(f"The Prefect UI is at {url}. Ctrl-C stops it and the worker.", flush=True)
            try:
                sys.exit(worker.wait())
            except KeyboardInterrupt:
                _end_runs(client, worker)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=4200, help="of the Prefect server (default: 4200)")
    parser.add_argument("--report-port", type=int, help="of the runs' reports (default: --port plus 10)")
    parser.add_argument(
        "--keep-deployments", action="store_true", help="do not apply prefect.yaml, so edits in the UI stay"
    )
    return parser.parse_args()


def _serve_reports(stack: ExitStack, client: SyncPrefectClient, port: int) -> None:
    try:
        address = stack.enter_context(serving_reports(client, port))
    except (OSError, OverflowError) as error:
        print(f"Warning: reports cannot be served on port {port} ({error}). Set --report-port.", flush=True)
        return
    current = client.read_variable_by_name(VARIABLE)
    if not current or re.fullmatch(r"http://127\.0\.0\.1:\d+", str(current.value)):  # or the user has set it
        Variable.set(VARIABLE, address, overwrite=True)


def _deploy(client: SyncPrefectClient) -> None:
    before = _stored_deployments(client)
    _run("deploy", "--all")
    if lines := list(_replaced(before, _stored_deployments(client))):
        warning = (
            "Warning: prefect.yaml has replaced these values. --keep-deployments leaves them as they are."
        )
        print(warning, *lines, sep="\n  ", flush=True)


def _end_runs(client: SyncPrefectClient, worker: subprocess.Popen[bytes]) -> None:
    """Prefect's worker would leave them running. They need it for their output, and the server to report."""
    worker.send_signal(signal.SIGSTOP)  # or it would start the next run
    try:
        runs = _runs_of(worker)
        for process in runs:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        while _runs_of(worker) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process, run_id in runs.items():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # each run has its own process group
            state = client.read_flow_run(run_id).state
            if not (state and state.is_final()):
                client.set_flow_run_state(run_id, Crashed(message="The pool was stopped."), force=True)
            print("A run was stopped. Its finished work is kept, so run it again for the rest.", flush=True)
    finally:
        worker.terminate()
        worker.send_signal(signal.SIGCONT)
    with suppress(subprocess.TimeoutExpired):
        worker.wait(_GRACE_SECONDS)  # on a second signal it would kill itself


def _runs_of(worker: subprocess.Popen[bytes]) -> dict[psutil.Process, UUID]:
    """The processes of the runs that have not yet exited."""
    runs = {}
    for child in psutil.Process(worker.pid).children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and (run_id := child.environ().get(_RUN_ID)):
                runs[child] = UUID(run_id)
    return runs


def _run(*command: str) -> None:
    if subprocess.run([*_PREFECT, "--no-prompt", *command]).returncode:
        sys.exit(f"Error: `prefect {command[0]}` failed.")


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/api/health").is_success
    except httpx.TransportError:
        return False


def _running(*command: str) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Ctrl-C does not reach it directly, so that we can stop the worker before the server."""
    return process_group([*_PREFECT, *command], _GRACE_SECONDS)


def _stored_deployments(client: SyncPrefectClient) -> Deployments:
    """What a user can edit in the UI."""
    return {
        f"{client.read_flow(found.flow_id).name}/{found.name}": {
            **found.model_dump(mode="json", include=_EDITABLE),
            "parameters": _without_defaults(
                found.parameters, schema := found.parameter_openapi_schema or {}, schema
            ),
            "concurrency_limit": found.global_concurrency_limit and found.global_concurrency_limit.limit,
            "schedules": [
                {**entry.schedule.model_dump(mode="json", exclude={"anchor_date"}), "active": entry.active}
                for entry in found.schedules
            ],
        }
        for found in client.read_deployments()
    }


def _replaced(before: Deployments, after: Deployments) -> Iterator[str]:
    """One line per value that has changed, so that the user can put it into prefect.yaml."""
    for name in sorted(before.keys() & after.keys()):
        old, new = dict(_flat(before[name])), dict(_flat(after[name]))
        for key in {**old, **new}:
            if old.get(key) != new.get(key):
                was, now = (repr(values[key]) if key in values else "not set" for values in (old, new))
                yield f"{name}: {key} was {was}, and is now {now}."


def _without_defaults(value: Any, field: dict[str, Any], schema: dict[str, Any]) -> Any:
    """The form saves every default too, and they would bury the one value that was edited."""
    field = schema["definitions"][field["$ref"].rpartition("/")[2]] if "$ref" in field else field
    if isinstance(value, list):
        return [_without_defaults(item, field.get("items", {}), schema) for item in value]
    if not isinstance(value, dict):
        return value
    fields = field.get("properties", {})
    return {
        key: _without_defaults(item, fields.get(key, {}), schema)
        for key, item in value.items()
        if item != fields.get(key, {}).get("default")
    }


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


if __name__ == "__main__":
    main()
