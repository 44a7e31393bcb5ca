"""The Prefect server of a run: the one at PREFECT_API_URL, or else a temporary one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from filelock import FileLock
from prefect import get_client
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings

from flows.runtime.outage import ANSWER_SECONDS, stop_sending, without_password
from router_core.errors import InputError, Unavailable
from tasks.engine.monitoring import in_background

_STOP_SECONDS = 30


@contextmanager
def prefect_server() -> Iterator[None]:
    """Check the configured server, or start one for the length of the block. Blocks may be nested.

    Prefect's own temporary server survives a killed run, and stops before the last events are sent.
    """
    if url := PREFECT_API_URL.value():
        _check(url)
        yield
        return
    with _temporary_server() as url, temporary_settings({PREFECT_API_URL: url}):
        try:
            yield
        finally:
            stop_sending(_STOP_SECONDS)


def _check(url: str) -> None:
    def read_one_flow() -> None:  # the health check would pass without a key, and on any web server
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)

    unreachable = "cannot be reached{}. Start that server or correct the URL"
    not_prefect = "is not a Prefect API. Correct the URL (it usually ends in /api)"
    try:
        in_background(read_one_flow).result(ANSWER_SECONDS)
        return
    except TimeoutError:
        problem = unreachable.format(f" (no answer in {ANSWER_SECONDS} seconds)")
    except httpx.TransportError as error:
        problem = unreachable.format(f" ({str(error).rstrip('.')})")
    except httpx.HTTPStatusError as error:  # its message would show the password
        status = error.response.status_code
        if status in (401, 403):
            problem = "refused access. Set PREFECT_API_KEY or PREFECT_API_AUTH_STRING to what it expects"
        else:
            problem = unreachable.format(f" (HTTP {status})") if status >= 500 else not_prefect
    except (ValueError, httpx.InvalidURL, httpx.HTTPError):
        problem = not_prefect
    shown = without_password(url)
    raise Unavailable(f"The server at {shown} {problem}, or unset PREFECT_API_URL to use a temporary server.")


@contextmanager
def _temporary_server() -> Iterator[str]:
    starting = FileLock(PREFECT_HOME.value() / "funnel-router.lock")
    with (
        starting,
        subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
            env=os.environ | {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_UI_ENABLED": "false"},
            stdin=subprocess.PIPE,  # closing it stops the server, so a killed run leaves none behind
            stdout=subprocess.PIPE,
            start_new_session=True,  # after Ctrl-C the flow still needs it, to record how it ended
            text=True,
        ) as server,
    ):
        assert server.stdin and server.stdout
        try:
            port = server.stdout.readline().strip()
            starting.release()  # two servers that create or migrate Prefect's database at once would fail
            if not port.isdecimal():
                raise InputError(
                    "Prefect's local server did not start. Set PREFECT_API_URL to use another one."
                )
            yield f"http://127.0.0.1:{port}/api"
        finally:
            server.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()
