"""A Prefect server for the length of one command, unless the user has configured their own."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from router_core.errors import InputError


@contextmanager
def prefect_server() -> Iterator[None]:
    """Prefect's own temporary server stops before the client's last events are sent; this one waits."""
    if PREFECT_API_URL.value():
        yield
        return
    with subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
        env=os.environ | {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_UI_ENABLED": "false"},
        stdin=subprocess.PIPE,  # closing it stops the server, so a killed command leaves none behind
        stdout=subprocess.PIPE,
        start_new_session=True,  # after Ctrl-C the flow still needs it, to record how it ended
        text=True,
    ) as server:
        assert server.stdout is not None
        port = server.stdout.readline().strip()
        if not port.isdecimal():
            raise InputError("Prefect's local server did not start. Set PREFECT_API_URL to use another one.")
        with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api"}):
            try:
                yield
            finally:
                APILogWorker.drain_all()
                EventsWorker.drain_all()
