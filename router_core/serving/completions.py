"""POST /v1/chat/completions.

This is a plain ASGI endpoint, so that one scope holds a request's concurrency slot and its generation from
the first byte to the last, and frees both as soon as the client disconnects.
"""

import asyncio
import json
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from router_core.engines import Service
from router_core.errors import EngineError
from router_core.inference.request import GenerationRequest, Route
from router_core.serving.chat_request import ApiError, ChatRequest, read_request
from router_core.serving.metrics import Metrics
from router_core.serving.text_stream import TextStream

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20
_BODY_TIMEOUT = 30  # seconds
_CLIENT_CLOSED = 499


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)


class ChatCompletions:
    def __init__(self, service: Service, metrics: Metrics, max_requests: int) -> None:
        self._service, self._metrics, self._max_requests = service, metrics, max_requests
        self._slots = asyncio.Semaphore(max_requests)
        self._parser_thread = ThreadPoolExecutor(1)  # tokenizing a long prompt must not stall the streams
        service.prompter.text([])  # warm up: the first call is slow

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._slots.locked():
                raise ApiError(
                    429,
                    "rate_limit_exceeded",
                    f"{self._max_requests} requests are already running. Retry later.",
                )
            async with self._slots:
                with self._metrics.running.track_inprogress():
                    status = await self._handle(Request(scope, receive), send)
        except ClientDisconnect:
            status = _CLIENT_CLOSED
        except ApiError as error:
            status = error.status
            await error_response(error)(scope, receive, send)
        self._metrics.requests.labels(status).inc()

    async def _handle(self, http: Request, send: Send) -> int:
        body = await _read_body(http)
        started = time.perf_counter()
        request, job = await asyncio.get_running_loop().run_in_executor(
            self._parser_thread, read_request, body, self._service
        )
        # Once the body has been read, the only message left to receive is the client's disconnect.
        tasks = (
            asyncio.ensure_future(self._reply(request, job, http, send, started)),
            asyncio.ensure_future(http.receive()),
        )
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return tasks[0].result() if tasks[0].done() else _CLIENT_CLOSED
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _reply(
        self, request: ChatRequest, job: GenerationRequest, http: Request, send: Send, started: float
    ) -> int:
        text = TextStream(self._service.prompter.text, request.stops)
        reply: _Reply | None = None
        try:
            async with aclosing(self._service.engine.stream(job)) as deltas:
                async for delta in deltas:
                    if reply is None:
                        # Nothing is sent before the first token, because the expert is not known until then.
                        reply = _Reply(delta.route, send)
                        self._record_first_token(job, delta.route, time.perf_counter() - started)
                        if request.stream:
                            await reply.open_stream()
                    self._metrics.tokens.labels("completion").inc(len(delta.tokens))
                    if (new_text := text.add(delta)) and request.stream:
                        await reply.chunk({"content": new_text})
                    if text.finish and not delta.finish:
                        break
        except EngineError as failure:
            logger.warning("%s", failure)
            error = ApiError(
                502, "engine_error", "The engine failed on this request; the server's log says why."
            )
            if reply is None or not request.stream:
                raise error from None
            await reply.event(error.body, last=True)
            return error.status

        assert reply is not None
        prompt_tokens, reply_tokens = len(job.prompt.ids), len(text.tokens)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
        }
        if request.stream:
            await reply.chunk({}, text.finish)
            if request.stream_options and request.stream_options.include_usage:
                await reply.event(reply.body("chat.completion.chunk", choices=[], usage=usage))
            await reply.event("[DONE]", last=True)
        else:
            message = {"role": "assistant", "content": text.text}
            choice = {"index": 0, "message": message, "finish_reason": text.finish}
            await JSONResponse(reply.body("chat.completion", choices=[choice], usage=usage))(
                http.scope, http.receive, send
            )
        return 200

    def _record_first_token(self, job: GenerationRequest, route: Route, seconds: float) -> None:
        reason = "forced" if job.route else "fallback" if route.fallback else "routed"
        self._metrics.routes.labels(route.expert, reason).inc()
        self._metrics.tokens.labels("prompt").inc(len(job.prompt.ids))
        self._metrics.first_token.observe(seconds)


class _Reply:
    """One completion in OpenAI's format. `model` is the expert, and `route` says how it was chosen."""

    def __init__(self, route: Route, send: Send) -> None:
        self._send = send
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": route.expert,
            "route": asdict(route),
        }

    def body(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {**self._head, "object": kind, **fields}

    async def open_stream(self) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.chunk({"role": "assistant", "content": ""})

    async def chunk(self, delta: dict[str, str], finish: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        await self.event(self.body("chat.completion.chunk", choices=[choice]))

    async def event(self, data: dict[str, Any] | str, last: bool = False) -> None:
        line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        await self._send({"type": "http.response.body", "body": line.encode(), "more_body": not last})


async def _read_body(http: Request) -> bytes:
    too_large = ApiError(413, "request_too_large", f"The body is larger than {MAX_BODY_BYTES} bytes.")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(
            408, "request_timeout", f"The body did not arrive in {_BODY_TIMEOUT} seconds."
        ) from None
    return bytes(body)
