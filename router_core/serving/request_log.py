"""Append requests to the file of `--log-requests`, in a thread, so that the disk never holds up a reply.

A row has a `prompt` and a `completion`, not one chat. Clients send a chat's earlier replies again with each
request, and those must not be learned once per request.
"""

import asyncio
import fcntl
import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Literal

from router_core.data.chats import read_turn
from router_core.data.fields import parse_row
from router_core.data.logs import HANDED_OVER
from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, within_limits
from router_core.errors import InputError
from router_core.serving.api_errors import ApiError, blaming
from router_core.serving.metrics import Metrics
from router_core.serving.question import Json, Question
from router_core.serving.reply_writer import ReplyChoice

logger = logging.getLogger(__name__)

Ending = Literal["cancelled", "error"]
WHOLE = ("stop", "tool_calls")
_ROUTE = ("expert", "expert_id", "confidence", "fallback", "answer_confidence", "handover")
_MOST_WAITING = 1000


@dataclass(frozen=True)
class LoggedRequest:
    api: str
    question: Question
    origin: Json
    """The route, the bundle's fingerprint and the number of dropped messages, as a reply has them."""
    id: str | None
    choices: list[ReplyChoice]
    ending: Ending | None
    started: float
    seconds: float

    def lines(self) -> bytes:
        """One line per choice."""
        return b"".join(_line(self._row(number, choice)) for number, choice in enumerate(self.choices))

    def _row(self, number: int, choice: ReplyChoice) -> Json:
        question = self.question
        row: Json = {
            "id": self.id,
            "prompt": [*map(read_turn, question.messages)],
            "tools": [] if question.tool_choice.mode == "none" else question.tools,
            "completion": [_turn(choice)],
        }
        # Only inside `metadata` can no key be taken for a topic or a label.
        metadata = {
            "time": datetime.fromtimestamp(self.started, UTC).isoformat(timespec="milliseconds"),
            "api": self.api,
            "requested_model": question.model,
            "choice": number,
            "model": self.origin.get("model"),
            **dict.fromkeys(_ROUTE),
            **self.origin.get("route", {}),
            "system_fingerprint": self.origin["system_fingerprint"],
            "dropped_messages": self.origin["dropped_messages"],
            "finish_reason": choice.finish or self.ending,
            "seconds": round(self.seconds, 3),
            "feedback": None,
        }
        metadata["answer_confidence"] = choice.answer_confidence
        # Learning the bundle's own replies would only repeat its mistakes.
        keep = metadata["handover"] in HANDED_OVER and choice.finish in WHOLE and can_be_learned(row)
        return row | {"keep": keep, "metadata": metadata}


def _line(row: Json) -> bytes:
    """Raises `InputError` if the line would keep the whole file from being read."""
    line = json.dumps(within_limits(row, "its row"), ensure_ascii=False) + "\n"
    if len(line) > MAX_CHARACTERS:
        raise InputError(f"its row {TOO_LONG}")
    return line.encode(errors="backslashreplace")  # in a JSON string, that is a valid escape


def _turn(choice: ReplyChoice) -> Json:
    turn: Json = {"role": "assistant", "content": choice.content}
    if choice.reasoning:
        turn["reasoning_content"] = choice.reasoning
    if choice.calls:
        turn["tool_calls"] = [call.as_json() for call in choice.calls]
    return turn


def can_be_learned(row: Json) -> bool:
    """The server takes chats that are malformed as training data, and one such row would stop `train`."""
    columns = {"question": "prompt", "answer": "completion", "tools": "tools"}
    try:
        return bool(parse_row("", {field: {name: row[name]} for field, name in columns.items()}, {}).samples)
    except InputError:
        return False


class RequestLog:
    def __init__(self, path: Path, metrics: Metrics) -> None:
        self._path, self._thread, self._room = path, ThreadPoolExecutor(1), threading.Semaphore(_MOST_WAITING)
        self._written, self._lost = (metrics.logged.labels(result) for result in ("written", "lost"))
        self._fault: str | None = None  # the last one that was reported
        self._reader = ThreadPoolExecutor(1)  # so that no search holds up the writing
        try:
            self._open().close()
        except OSError as error:
            raise InputError(f"--log-requests: cannot write {str(path)!r}: {error.strerror}.") from None

    def add(self, request: LoggedRequest) -> None:
        if self._room.acquire(blocking=False):
            self._thread.submit(self._write, request)
        else:
            self._lose("the disk is too slow")

    async def amend(self, id: str, choice: int, change: Callable[[Json], Json]) -> Json:
        """Append a changed copy of a reply's row, and return it."""

        def work() -> Json:
            self._thread.submit(int).result()  # that row may still be waiting
            if (logged := self._find(id, choice)) is None:
                message = "The request log has no reply with that id and choice. It may have been rotated."
                raise ApiError(404, "reply_not_found", message, "id")
            with blaming("correction"):
                self._append(_line(row := change(logged)))
            return row

        try:
            return await asyncio.wrap_future(self._reader.submit(work))
        except OSError as error:
            raise ApiError(503, "log_unavailable", f"The feedback is not stored: {error.strerror}.") from None

    def _find(self, id: str, choice: int) -> Json | None:
        """A user may have edited the file, so a line can be anything."""
        wanted = json.dumps(id).encode()
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in (line for line in file if wanted in line):
                with suppress(ValueError, LookupError, TypeError, AttributeError):
                    row = json.loads(line)
                    if row["id"] == id and row["metadata"].get("choice", 0) == choice:
                        return row
        return None

    def close(self) -> None:
        """Wait until every request is written."""
        self._reader.shutdown()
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
