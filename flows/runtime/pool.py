"""Start a local Prefect server, the work pool, the deployments in ./prefect.yaml, and one worker."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import AbstractContextManager, suppress

import httpx

from router_core.processes import process_group

POOL = "gpu"
_PREFECT = [sys.executable, "-m", "prefect"]
_GRACE_SECONDS = 20  # a busy worker can miss its signal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=4200)
    port = parser.parse_args().port
    url = f"http://127.0.0.1:{port}"
    os.environ["PREFECT_API_URL"] = f"{url}/api"
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with (
        suppress(KeyboardInterrupt),
        _running("server", "start", "--host", "127.0.0.1", "--port", str(port)) as server,
    ):
        while not _is_up(url):
            if server.poll() is not None:
                sys.exit("Error: the Prefect server did not start.")
            time.sleep(0.5)
        for command in (
            ["work-pool", "create", POOL, "--type", "process", "--overwrite"],
            ["deploy", "--all"],
        ):
            if subprocess.run([*_PREFECT, "--no-prompt", *command]).returncode:
                sys.exit(f"Error: `prefect {command[0]}` failed.")
        with _running("worker", "start", "--pool", POOL, "--limit", "1") as worker:  # a run takes all devices
            print(f"The Prefect UI is at {url}. Ctrl-C stops it and the worker.", flush=True)
            sys.exit(worker.wait())


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/api/health").is_success
    except httpx.TransportError:
        return False


def _running(*command: str) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Ctrl-C does not reach it directly, so that we can stop the worker before the server."""
    return process_group([*_PREFECT, *command], _GRACE_SECONDS)
