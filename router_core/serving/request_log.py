"""Append requests to the file of `--log-requests`, in a thread, so that the disk never holds up a reply."""

import fcntl
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

from router_core.errors import InputError
from router_core.serving.log_rows import LoggedRequest
from router_core.serving.metrics import Metrics

logger = logging.getLogger(__name__)

_MOST_WAITING = 1000


class RequestLog:
    def __init__(self, path: Path, metrics: Metrics) -> None:
        self._path, self._thread, self._room = path, ThreadPoolExecutor(1), threading.Semaphore(_MOST_WAITING)
        self._written, self._lost = (metrics.logged.labels(result) for result in ("written", "lost"))
        self._fault: str | None = None  # the last one that was reported
        try:
            self._open().close()
        except OSError as error:
            raise InputError(f"--log-requests: cannot write {str(path)!r}: {error.strerror}.") from None

    def add(self, request: LoggedRequest) -> None:
        if self._room.acquire(blocking=False):
            self._thread.submit(self._write, request)
        else:
            self._lose("the disk is too slow")

    def close(self) -> None:
        """Wait until every request is written."""
        self._thread.shutdown()

    def _write(self, request: LoggedRequest) -> None:
        try:
            self._append(request.lines())
        except Exception as error:  # nobody waits for this thread's result
            self._lose(getattr(error, "strerror", None) or str(error))
        else:
            self._written.inc()
            self._fault = None
        finally:
            self._room.release()

    def _lose(self, fault: str) -> None:
        self._lost.inc()
        if fault != self._fault:
            self._fault = fault
            logger.warning("Serving goes on, but a request is not logged in %s: %s", self._path, fault)

    def _append(self, lines: bytes) -> None:
        """The file is opened each time, so it can be rotated or replaced without a signal."""
        with self._open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # another server may write to it too
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # as an editor may leave it
                lines = b"\n" + lines
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(size)  # half a line would stop `train`
                raise

    def _open(self) -> FileIO:
        """Only its owner can read a new file, because it holds what users wrote."""
        return FileIO(self._path, "a+", opener=lambda path, flags: os.open(path, flags, 0o600))
