"""Run a child process, and make sure that it and its own children are stopped afterwards."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any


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
