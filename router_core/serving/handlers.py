"""Handle the POST requests.

The handlers are plain ASGI, so that one scope holds a request's slots and its generation from the first byte
to the last, and frees both as soon as the client hangs up.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from router_core.errors import EngineError, EngineRefusal
from router_core.serving.api_errors import ApiError, error_response, invalid
from router_core.serving.chat_completions import ChatRequest, ChatWriter, RouteRequest
from router_core.serving.config import ServerOptions
from router_core.serving.connection import Connection
from router_core.serving.feedback import Feedback
from router_core.serving.handover import LargerModel
from router_core.serving.metrics import Metrics
from router_core.serving.preparing import Prepared
from router_core.serving.question import Question, RequestBody
from router_core.serving.reply_writer import ReplyChoice, ReplyWriter, origin_of
from router_core.serving.request_log import Ending, LoggedRequest, RequestLog
from router_core.serving.responder import Responder
from router_core.serving.responses import ResponsesRequest, ResponsesWriter
from router_core.serving.served import ServedBundle

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499
_LARGE_BODY = 32 << 10  # bytes
_Work = Callable[[Connection, bytes, ServedBundle], Coroutine[Any, Any, int]]


@dataclass(frozen=True)
class _Api:
    name: str
    kind: type[RequestBody]
    writer: type[ReplyWriter] | None


_APIS = {
    "/v1/chat/completions": _Api("chat", ChatRequest, ChatWriter),
    "/v1/responses": _Api("responses", ResponsesRequest, ResponsesWriter),
    "/v1/route": _Api("route", RouteRequest, None),
}


class Handlers:
    def __init__(self, current: Callable[[], ServedBundle], metrics: Metrics, options: ServerOptions) -> None:
        self.current, self.metrics = current, metrics
        self._running, self._max_requests = 0, options.max_requests
        self._log = RequestLog(options.request_log, metrics) if options.request_log else None
        self._larger = LargerModel(options.handover) if options.handover else None
        # Large bodies and schemas have their own thread, so that other requests never wait for them.
        self._threads = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def routes(self) -> list[Route]:
        work: dict[str, _Work] = {path: partial(self._handle, api) for path, api in _APIS.items()}
        work["/v1/feedback"] = self._feedback
        return [Route(path, _Handler(self, own), methods=["POST"]) for path, own in work.items()]

    def close(self) -> None:
        if self._log:
            self._log.close()

    async def serve(self, connection: Connection, work: _Work) -> None:
        try:
            with self._slots(1), self.metrics.running.track_inprogress():
                body = await connection.body(self.current().max_bytes)
                with (served := self.current()).in_use():
                    status = await connection.while_connected(work(connection, body, served))
        except ClientDisconnect:
            status = _CLIENT_CLOSED
        except ApiError as error:
            status = error.status
            await connection.respond(error_response(error))
        self.metrics.requests.labels(status).inc()

    @contextmanager
    def _slots(self, count: int) -> Iterator[None]:
        if self._running + count > self._max_requests:
            message = f"At most {self._max_requests} replies are generated at once. Retry later."
            raise ApiError(429, "rate_limit_exceeded", message)
        self._running += count
        try:
            yield
        finally:
            self._running -= count

    async def _prepare(self, body: bytes, api: _Api, served: ServedBundle) -> tuple[RequestBody, Prepared]:
        def read() -> tuple[RequestBody, Question]:
            request = api.kind.read(body)
            served.other_options.check(request.other_options)
            return request, request.question()

        in_thread, slow = asyncio.get_running_loop().run_in_executor, len(body) > _LARGE_BODY
        request, question = await in_thread(self._threads[slow], read)
        if question.choices > self._max_requests:
            raise invalid("n", f"At most {self._max_requests} replies are generated at once.")
        slow = slow or question.schema is not None or bool(question.tools)
        return request, await in_thread(self._threads[slow], served.preparers[slow], question)

    async def _feedback(self, connection: Connection, body: bytes, served: ServedBundle) -> int:
        if self._log is None:
            raise ApiError(400, "no_request_log", "Feedback needs a server that runs with --log-requests.")
        (feedback := Feedback.read(body)).check()
        row = await self._log.amend(feedback.id, feedback.choice, feedback.row)
        await connection.send_json(json.dumps({"object": "feedback", "id": feedback.id, "keep": row["keep"]}))
        return 200

    async def _handle(self, api: _Api, connection: Connection, body: bytes, served: ServedBundle) -> int:
        started, arrived = time.perf_counter(), time.time()
        request, prepared = await self._prepare(body, api, served)
        fingerprint, service = served.fingerprint, served.service
        writer = (
            api.writer(request, prepared, fingerprint, served.grammars.token_bytes) if api.writer else None
        )
        origin = origin_of(prepared, fingerprint)
        ending: Ending | None = "error"
        with self._slots(prepared.question.choices - 1 if writer else 0):
            try:
                if writer is None:
                    origin["route"] = route = (await prepared.route(service.engine)).as_json()
                    found = {"object": "route", **route, "system_fingerprint": fingerprint}
                    await connection.send_json(json.dumps(found))
                else:
                    await Responder(served, self._larger, self.metrics, connection, writer, started).run()
                ending = None
            except asyncio.CancelledError:
                ending = "cancelled"
                raise
            except (EngineError, ApiError) as failure:
                return await _report(failure, connection, writer)
            finally:
                seconds = time.perf_counter() - started
                if self._log:
                    id, choices = (writer.public_id, writer.choices) if writer else (None, [ReplyChoice()])
                    origin = writer.origin if writer else origin
                    self._log.add(
                        LoggedRequest(
                            api.name, prepared.question, origin, id, choices, ending, arrived, seconds
                        )
                    )
        self.metrics.latency.labels(api.name).observe(seconds)
        return 200


async def _report(failure: EngineError | ApiError, connection: Connection, writer: ReplyWriter | None) -> int:
    """Raise the client's error, or end the stream with it and return its status."""
    if isinstance(failure, ApiError):
        error = failure
    elif isinstance(failure, EngineRefusal):
        error = ApiError(400, "invalid_request", str(failure))
    else:
        error = ApiError(502, "engine_error", "The engine failed on this request; the server's log says why.")
    logger.warning("%s", failure)
    if writer is None or not connection.streaming:
        raise error from None
    await connection.send_events(writer.failure(error), last=True)
    return error.status


@dataclass(frozen=True)
class _Handler:
    """Starlette passes ASGI's arguments to an object, but a `Request` to a function."""

    handlers: Handlers
    work: _Work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handlers.serve(Connection(scope, receive, send), self.work)
