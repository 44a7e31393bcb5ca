"""A child process that leaves nothing behind."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def process_group(command: Sequence[str], grace: float, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own. At the end it has `grace` seconds to stop, and then its group is killed."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    # It ends the child's workers too, which may hold an accelerator's memory, even if this process is killed.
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
