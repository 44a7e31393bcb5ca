"""Exclusive locks across processes and machines. A lock is released if its holder is killed."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count

from filelock import FileLock

from storage.workspace import Workspace

LEASE_SECONDS = 30.0
_FREE = b"free"


def lock(workspace: Workspace, name: str, wait: bool = True) -> AbstractContextManager[object]:
    """Without `wait`, a lock that is in use raises `TimeoutError`."""
    if workspace.is_local:
        return FileLock(workspace.path(f"locks/{name}"), timeout=-1 if wait else 0)
    return _lease(workspace, f"locks/{name}", wait)


@contextmanager
def _lease(workspace: Workspace, folder: str, wait: bool) -> Iterator[None]:
    """A lock for object stores. They have no locks, but can create a file only if it does not exist yet.

    Lease files are numbered. Whoever created the highest number holds the lock, for as long as it keeps
    updating that file. Waiters time the updates on their own clocks, and no file is ever deleted, so a waiter
    cannot take the lease away from a new holder.
    """
    path, ended = _claim(workspace, folder, wait), threading.Event()

    def send_heartbeats() -> None:
        for number in count(1):
            if ended.wait(LEASE_SECONDS / 6):
                return
            with suppress(Exception):  # the next heartbeat may succeed
                workspace.fs.pipe_file(path, str(number).encode())

    heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        ended.set()
        heartbeat.join()
        with suppress(Exception):  # if this fails, the lease expires by itself
            workspace.fs.pipe_file(path, _FREE)


def _claim(workspace: Workspace, folder: str, wait: bool) -> str:
    seen, since = None, time.monotonic()
    while True:
        last = max(map(int, workspace.names_in(folder)), default=0)
        content = workspace.fs.cat_file(workspace.path(f"{folder}/{last}")) if last else _FREE
        if (last, content) != seen:
            if seen and content != _FREE and not wait:
                raise TimeoutError(f"{folder} is in use")
            seen, since = (last, content), time.monotonic()
        if content == _FREE or time.monotonic() - since > LEASE_SECONDS:
            name = f"{folder}/{last + 1}"
            try:
                workspace.fs.pipe_file(workspace.path(name), b"0", mode="create")
                return workspace.path(name)
            # Another writer was faster. Each store has its own error for that, and S3 also has a conflict.
            except OSError as error:
                if "conflict" not in str(error).lower() and not workspace.exists(name):
                    raise
        time.sleep(LEASE_SECONDS / 30)
