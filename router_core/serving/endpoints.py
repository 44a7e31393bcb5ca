"""The routes that run the model.

They are plain ASGI, so that one scope holds a request's slots and its generation from the first byte to the
last, and frees both as soon as the client hangs up.
"""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from router_core.backbone.prompts import Prompter
from router_core.engines import Service
from router_core.errors import EngineError, EngineRefusal
from router_core.inference.grammar import Grammars
from router_core.serving.api_errors import ApiError, error_response, invalid
from router_core.serving.chat_reply import ChatReply
from router_core.serving.chat_request import ChatRequest, RouteRequest
from router_core.serving.config import ServerOptions
from router_core.serving.connection import Connection
from router_core.serving.jobs import Job, JobMaker
from router_core.serving.metrics import Metrics
from router_core.serving.question import RequestBody
from router_core.serving.replies import Reply
from router_core.serving.responder import Responder
from router_core.serving.responses_reply import ResponsesReply
from router_core.serving.responses_request import ResponsesRequest
from router_core.serving.unsupported import OtherOptions

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499
_LARGE_BODY = 32 << 10  # bytes
_BYTES_PER_TOKEN = 16  # enough for text in JSON's escapes

_APIS: dict[str, tuple[type[RequestBody], type[Reply] | None]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
    "/v1/route": (RouteRequest, None),
}


class Endpoints:
    def __init__(self, service: Service, metrics: Metrics, options: ServerOptions) -> None:
        self._service, self._metrics, self._max_requests = service, metrics, options.max_requests
        self._running, self._fingerprint = 0, service.bundle.fingerprint
        self._max_bytes = max(1 << 20, _BYTES_PER_TOKEN * service.context)
        prompter = service.prompter
        self._grammars = Grammars(prompter, service.max_reply_tokens)
        self._other_options = OtherOptions(bool(prompter.config.thinking), options.ignored)
        # Large bodies have their own thread and tokenizer, so that small ones never wait for them.
        spare = Prompter(prompter.config, prompter.architecture, prompter.template)
        self._lanes = [
            (ThreadPoolExecutor(1), JobMaker(service, own, self._grammars, options))
            for own in (prompter, spare)
        ]

    def routes(self) -> list[Route]:
        return [Route(path, _Endpoint(self, *kinds), methods=["POST"]) for path, kinds in _APIS.items()]

    async def serve(
        self, connection: Connection, kind: type[RequestBody], format: type[Reply] | None
    ) -> None:
        try:
            with self._slots(1), self._metrics.running.track_inprogress():
                body = await connection.body(self._max_bytes)
                status = await connection.while_connected(self._handle(connection, body, kind, format))
        except ClientDisconnect:
            status = _CLIENT_CLOSED
        except ApiError as error:
            status = error.status
            await connection.respond(error_response(error))
        self._metrics.requests.labels(status).inc()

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

    async def _handle(
        self, connection: Connection, body: bytes, kind: type[RequestBody], format: type[Reply] | None
    ) -> int:
        started, (thread, make_job) = time.perf_counter(), self._lanes[len(body) > _LARGE_BODY]

        def read() -> tuple[RequestBody, Job]:
            request = kind.read(body)
            self._other_options.check(request.other_options)
            if (question := request.question()).choices > self._max_requests:
                raise invalid("n", f"At most {self._max_requests} replies are generated at once.")
            return request, make_job(question)

        request, job = await asyncio.get_running_loop().run_in_executor(thread, read)
        reply = format(request, job, self._fingerprint, self._grammars.token_bytes) if format else None
        try:
            if reply is None:
                route = job.forced or await self._service.engine.route(job.routed_by)
                found = {"object": "route", **asdict(route), "system_fingerprint": self._fingerprint}
                await connection.send_json(json.dumps(found))
            else:
                with self._slots(job.question.choices - 1):
                    await Responder(self._service, self._metrics, connection, reply, started).run()
        except EngineError as failure:
            logger.warning("%s", failure)
            error = ApiError(
                502, "engine_error", "The engine failed on this request; the server's log says why."
            )
            if isinstance(failure, EngineRefusal):
                error = ApiError(400, "invalid_request", str(failure))
            if reply is None or not connection.streaming:
                raise error from None
            await connection.send_events(reply.failure(error), last=True)
            return error.status
        return 200


@dataclass(frozen=True)
class _Endpoint:
    """Starlette passes ASGI's arguments to an object, but a `Request` to a function."""

    endpoints: Endpoints
    kind: type[RequestBody]
    format: type[Reply] | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.endpoints.serve(Connection(scope, receive, send), self.kind, self.format)
