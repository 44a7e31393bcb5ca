"""Answer a file's rows as the server would, and write them in order. A stopped run goes on where it was."""

import asyncio
import fcntl
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import IO

from router_core.data.cells import as_json
from router_core.data.prompts import PromptRow
from router_core.engines import Service
from router_core.errors import EngineRefusal, InputError
from router_core.inference.request import Route
from router_core.serving.answer import Answer
from router_core.serving.api_errors import ApiError
from router_core.serving.chat_completions import ChatRequest
from router_core.serving.config import ServerOptions
from router_core.serving.question import Json
from router_core.serving.reply_writer import ReplyChoice
from router_core.serving.served import ServedBundle

_OURS = ("expert", "answer", "answer_confidence", "finish_reason", "tool_calls", "reasoning", "error")
_AHEAD = 16  # rows per running request that may wait behind a long reply


@contextmanager
def resumed(partial: Path) -> Iterator[tuple[IO[bytes], int]]:
    """The locked file, and the number of its whole lines. A line that a kill has cut is removed."""
    with partial.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another `generate` is writing {partial}.") from None
        file.seek(0)
        rows = size = 0
        for line in file:
            if line.endswith(b"\n"):
                rows, size = rows + 1, size + len(line)
        file.truncate(size)
        yield file, rows


async def write_answers(
    service: Service, expert: str, at_once: int, rows: Iterable[PromptRow], write: Callable[[Json], None]
) -> None:
    """An engine that fails stops the run, because that is no fault of the rows."""
    served, slots = ServedBundle(service, ServerOptions()), asyncio.Semaphore(at_once)

    async def line(row: PromptRow) -> Json:
        try:
            if isinstance(row.request, InputError):
                raise row.request
            async with slots:
                found = await _answer(served, {"model": expert, **row.request})
        except (InputError, ApiError, EngineRefusal) as error:
            found = {**dict.fromkeys(_OURS[:4]), "error": f"{row.place}: {error}"}
        return _renamed(row.values) | found

    waiting = deque[asyncio.Task[Json]]()
    try:
        for row in rows:
            waiting.append(asyncio.create_task(line(row)))
            if len(waiting) == _AHEAD * at_once:
                write(await waiting.popleft())
        while waiting:
            write(await waiting.popleft())
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)


async def _answer(served: ServedBundle, request: Json) -> Json:
    body = as_json(request).encode(errors="backslashreplace")
    prepared = served.preparers[0](ChatRequest.read(body).question())
    route = await prepared.route(served.service.engine) if prepared.long else prepared.forced
    routes, reply = set[Route](), ReplyChoice()
    answer = Answer(served.service, served.calibration, prepared, route, 0, lambda new: routes.add(new.route))
    async with aclosing(answer.pieces()) as pieces:
        async for piece in pieces:
            if piece:
                reply.add(piece)
    sure, calls = reply.answer_confidence, [{"name": c.name, "arguments": c.arguments} for c in reply.calls]
    values = routes.pop().expert, reply.content, sure and round(sure, 3), reply.finish, calls, reply.reasoning
    return {key: value for key, value in zip(_OURS, values, strict=False) if value or key in _OURS[:4]}


def _renamed(values: Json) -> Json:
    """A column with one of our names, such as a gold `answer`, is kept as `input_answer`."""

    def free(name: str) -> str:
        return free(f"input_{name}") if name in _OURS or name in values else name

    return {free(name) if name in _OURS else name: value for name, value in values.items()}
