"""Run a child process, and make sure that it and its own children are stopped afterwards."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

OWNER = "FUNNEL_ROUTER_OWNER_PID"


@contextmanager
def process_group(command: Sequence[str], grace: float, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` in its own process group. On exit it has `grace` seconds before the group is killed."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    # The reaper kills the group once its stdin closes, which happens even if this process is killed. That
    # also ends the child's workers, which may hold accelerator memory.
    reaper = subprocess.Popen(
        ["sh", "-c", f"read _; kill -s KILL -- -{process.pid} 2> /dev/null"],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        reaper.communicate()
        process.wait()


@cache
def end_with_owner() -> None:
    """If the variable `OWNER` names a process, exit when that is gone, even if it was killed.

    This is for a process that has left its owner's `process_group`.
    """

    def watch(pid: int) -> None:
        with suppress(OSError):
            while True:
                os.kill(pid, 0)
                time.sleep(1)
        os._exit(1)

    if pid := os.environ.get(OWNER):
        threading.Thread(target=watch, args=(int(pid),), daemon=True).start()
