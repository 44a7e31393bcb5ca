"""Start a local Prefect server, the work pool, the deployments in ./prefect.yaml, and one worker."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import httpx
import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.variables import Variable

from flows.runtime.deployments import replaced, selection, stored_deployments
from flows.runtime.report_links import VARIABLE, serving_reports
from router_core.processes import process_group

POOL = "gpu"
_PREFECT = [sys.executable, "-m", "prefect"]
_GRACE_SECONDS = 20  # a busy worker can miss its signal


def main() -> None:
    options = _options()
    if not Path("prefect.yaml").is_file():
        sys.exit("Error: there is no prefect.yaml in this folder.")
    url = f"http://127.0.0.1:{options.port}"
    os.environ["PREFECT_API_URL"] = f"{url}/api"
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = stack.enter_context(
            _running("server", "start", "--host", "127.0.0.1", "--port", str(options.port))
        )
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
            _deploy(client, options.old_names)
        with _running("worker", "start", "--pool", POOL, "--limit", "1") as worker:  # a run takes all devices
            print(f"The Prefect UI is at {url}. Ctrl-C stops it and the worker.", flush=True)
            sys.exit(worker.wait())


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=4200, help="of the Prefect server (default: 4200)")
    parser.add_argument("--report-port", type=int, help="of the runs' reports (default: --port plus 10)")
    deploying = parser.add_mutually_exclusive_group()
    deploying.add_argument(
        "--keep-deployments", action="store_true", help="do not apply prefect.yaml, so edits in the UI stay"
    )
    deploying.add_argument(
        "--old-names", action="store_true", help="also deploy train/on-demand and the other earlier names"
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


def _deploy(client: SyncPrefectClient, old_names: bool) -> None:
    before = stored_deployments(client)
    try:
        arguments = selection(before, old_names)
    except (yaml.YAMLError, KeyError, TypeError) as error:
        sys.exit(f"Error: prefect.yaml must list deployments, each with a name and an entrypoint ({error}).")
    _run("deploy", *arguments)
    if lines := list(replaced(before, stored_deployments(client))):
        warning = (
            "Warning: prefect.yaml has replaced these values. --keep-deployments leaves them as they are."
        )
        print(warning, *lines, sep="\n  ", flush=True)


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
