"""The routes that run the model.

They are plain ASGI, so that one scope holds a request's slots and its generation from the first byte to the
last, and frees both as soon as the client hangs up.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from router_core.errors import EngineError, EngineRefusal
from router_core.serving.api_errors import ApiError, error_response, invalid
from router_core.serving.chat_reply import ChatReply
from router_core.serving.chat_request import ChatRequest, RouteRequest
from router_core.serving.config import ServerOptions
from router_core.serving.connection import Connection
from router_core.serving.jobs import Job
from router_core.serving.log_rows import Ending, LoggedRequest
from router_core.serving.metrics import Metrics
from router_core.serving.question import RequestBody
from router_core.serving.replies import Choice, Reply, origin_of
from router_core.serving.request_log import RequestLog
from router_core.serving.responder import Responder
from router_core.serving.responses_reply import ResponsesReply
from router_core.serving.responses_request import ResponsesRequest
from router_core.serving.served import ServedBundle

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499
_LARGE_BODY = 32 << 10  # bytes


@dataclass(frozen=True)
class _Api:
    name: str
    kind: type[RequestBody]
    format: type[Reply] | None


_APIS = {
    "/v1/chat/completions": _Api("chat", ChatRequest, ChatReply),
    "/v1/responses": _Api("responses", ResponsesRequest, ResponsesReply),
    "/v1/route": _Api("route", RouteRequest, None),
}


class Endpoints:
    def __init__(self, current: Callable[[], ServedBundle], metrics: Metrics, options: ServerOptions) -> None:
        self.current, self.metrics = current, metrics
        self._running, self._max_requests = 0, options.max_requests
        self._log = RequestLog(options.request_log, metrics) if options.request_log else None
        # Large bodies have their own thread, so that small ones never wait for them.
        self._threads = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def routes(self) -> list[Route]:
        return [Route(path, _Endpoint(self, api), methods=["POST"]) for path, api in _APIS.items()]

    def close(self) -> None:
        if self._log:
            self._log.close()

    async def serve(self, connection: Connection, api: _Api) -> None:
        try:
            with self._slots(1), self.metrics.running.track_inprogress():
                body = await connection.body(self.current().max_bytes)
                with (served := self.current()).in_use():
                    status = await connection.while_connected(self._handle(connection, body, api, served))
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

    async def _handle(self, connection: Connection, body: bytes, api: _Api, served: ServedBundle) -> int:
        started, arrived, large = time.perf_counter(), time.time(), len(body) > _LARGE_BODY

        def read() -> tuple[RequestBody, Job]:
            request = api.kind.read(body)
            served.other_options.check(request.other_options)
            if (question := request.question()).choices > self._max_requests:
                raise invalid("n", f"At most {self._max_requests} replies are generated at once.")
            return request, served.job_makers[large](question)

        request, job = await asyncio.get_running_loop().run_in_executor(self._threads[large], read)
        fingerprint, service = served.fingerprint, served.service
        reply = api.format(request, job, fingerprint, served.grammars.token_bytes) if api.format else None
        origin = reply.origin if reply else origin_of(job, fingerprint)
        ending: Ending | None = "error"
        with self._slots(job.question.choices - 1 if reply else 0):
            try:
                if reply is None:
                    origin["route"] = route = asdict(job.forced or await service.engine.route(job.routed_by))
                    found = {"object": "route", **route, "system_fingerprint": fingerprint}
                    await connection.send_json(json.dumps(found))
                else:
                    await Responder(service, self.metrics, connection, reply, started).run()
                ending = None
            except asyncio.CancelledError:
                ending = "cancelled"
                raise
            except EngineError as failure:
                return await _report(failure, connection, reply)
            finally:
                seconds = time.perf_counter() - started
                if self._log:
                    id, choices = (reply.public_id, reply.choices) if reply else (None, [Choice()])
                    self._log.add(
                        LoggedRequest(api.name, job.question, origin, id, choices, ending, arrived, seconds)
                    )
        self.metrics.latency.labels(api.name).observe(seconds)
        return 200


async def _report(failure: EngineError, connection: Connection, reply: Reply | None) -> int:
    """Raise the client's error, or end the stream with it and return its status."""
    logger.warning("%s", failure)
    error = ApiError(502, "engine_error", "The engine failed on this request; the server's log says why.")
    if isinstance(failure, EngineRefusal):
        error = ApiError(400, "invalid_request", str(failure))
    if reply is None or not connection.streaming:
        raise error from None
    await connection.send_events(reply.failure(error), last=True)
    return error.status


@dataclass(frozen=True)
class _Endpoint:
    """Starlette passes ASGI's arguments to an object, but a `Request` to a function."""

    endpoints: Endpoints
    api: _Api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.endpoints.serve(Connection(scope, receive, send), self.api)
