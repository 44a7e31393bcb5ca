"""One request's connection, as plain ASGI: read its body, send its reply, and notice a hang-up."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from router_core.serving.api_errors import ApiError

T = TypeVar("T")

_BODY_TIMEOUT = 30  # seconds
_PATIENCE = 30  # ticks
_TICK = 1.0  # seconds


class ImpatientProtocol(H11Protocol):
    """Drops a client that keeps the server waiting for a request's headers, or for a reply to be read.

    The waits of one request add up, so it does not help to read a little now and then. uvicorn has no such
    limit, and ASGI cannot close a connection whose reply is still in the buffer.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watching = self.loop.create_task(self._watch())

    def connection_lost(self, exc: Exception | None) -> None:
        self._watching.cancel()
        super().connection_lost(exc)

    async def _watch(self) -> None:
        request, waited = self.cycle, 0
        while waited <= _PATIENCE:
            await asyncio.sleep(_TICK)
            if self.cycle is not request:
                request, waited = self.cycle, 0
            if request is None or request.response_complete or self.transport.get_write_buffer_size():
                waited += 1
        self.transport.abort()


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._send = Request(scope, receive), send
        self.streaming = False

    async def body(self, max_bytes: int) -> bytes:
        too_large = ApiError(413, "request_too_large", f"The body is larger than {max_bytes} bytes.")
        if int(self._request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT):
                async for chunk in self._request.stream():
                    body += chunk
                    if len(body) > max_bytes:
                        raise too_large
        except TimeoutError:
            raise ApiError(
                408, "request_timeout", f"The body did not arrive in {_BODY_TIMEOUT} seconds."
            ) from None
        return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancel the work if the client hangs up. After the body, no other message can arrive."""
        working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(self._request.receive())
        try:
            await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ClientDisconnect
            return working.result()
        finally:
            working.cancel()
            waiting.cancel()
            await asyncio.wait([working, waiting])

    async def respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def send_json(self, body: str) -> None:
        await self.respond(Response(body, media_type="application/json"))

    async def send_events(self, events: str, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": not last})
