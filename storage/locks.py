"""One holder at a time, across processes and machines. A killed holder's lock frees itself."""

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
    """An object store has no locks, only files that one writer alone can create.

    The holder is whoever created the highest number, for as long as it keeps changing that file. Waiters time
    the changes on their own clocks, and no file is deleted, so none can take a lease from its rightful heir.
    """
    path, ended = _claim(workspace, folder, wait), threading.Event()

    def beat() -> None:
        for number in count(1):
            if ended.wait(LEASE_SECONDS / 6):
                return
            with suppress(Exception):  # the next beat may get through
                workspace.fs.pipe_file(path, str(number).encode())

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        ended.set()
        heart.join()
        with suppress(Exception):  # it runs out by itself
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
            try:
                workspace.fs.pipe_file(path := workspace.path(f"{folder}/{last + 1}"), b"0", mode="create")
                return path
            except OSError as error:  # another was quicker; S3 calls a dead heat a conflict
                if not isinstance(error, FileExistsError) and "conflict" not in str(error).lower():
                    raise
        time.sleep(LEASE_SECONDS / 30)
