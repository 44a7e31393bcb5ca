"""Generate all choices of one reply, and send them as they grow or once they are whole."""

import asyncio
import json
import time
from contextlib import aclosing

from router_core.engines import Service
from router_core.inference.request import Delta
from router_core.serving.answer import Answer, Piece
from router_core.serving.connection import Connection
from router_core.serving.metrics import Metrics
from router_core.serving.replies import Reply


class Responder:
    def __init__(
        self, service: Service, metrics: Metrics, connection: Connection, reply: Reply, started: float
    ) -> None:
        self._service, self._metrics, self._connection, self._reply = service, metrics, connection, reply
        self._started, self._sending = started, asyncio.Lock()

    async def run(self) -> None:
        reply, job = self._reply, self._reply.job
        route = job.forced
        if route is None and (job.long or job.question.choices > 1):
            route = await self._service.engine.route(job.routed_by)
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(job.question.choices):
                    answer = Answer(self._service, job, route, number, self._observe)
                    tasks.create_task(self._follow(number, answer))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if reply.request.stream:
            await self._connection.send_events(reply.closing(), last=True)
        else:  # with logprobs, the body can have many megabytes
            await self._connection.send_json(await asyncio.to_thread(lambda: json.dumps(reply.whole())))

    async def _follow(self, number: int, answer: Answer) -> None:
        async with aclosing(answer.pieces()) as pieces:
            async for piece in pieces:
                if piece:
                    self._reply.choices[number].add(piece)
                if self._reply.request.stream:
                    await self._stream(number, piece)
        self._reply.tokens += answer.tokens
        if number == 0:
            self._reply.cached_tokens = answer.cached_tokens
        self._reply.reasoning_tokens += answer.reasoning_tokens

    async def _stream(self, number: int, piece: Piece | None) -> None:
        """Nothing is sent before the first token, because the expert is not known until then."""
        async with self._sending:
            opening = "" if self._connection.streaming else self._reply.opening()
            if events := opening + (self._reply.news(number, piece) if piece else ""):
                await self._connection.send_events(events)

    def _observe(self, delta: Delta) -> None:
        metrics, job, route = self._metrics, self._reply.job, delta.route
        metrics.tokens.labels("completion").inc(len(delta.tokens))
        if "route" not in self._reply.origin:
            self._reply.routed(route)
            reason = "forced" if job.forced else "fallback" if route.fallback else "routed"
            metrics.routes.labels(route.expert, reason).inc()
            if not job.forced:
                metrics.confidence.labels(route.expert).observe(route.confidence)
            metrics.tokens.labels("prompt").inc(len(job.prompt.ids))
            metrics.first_token.observe(time.perf_counter() - self._started)
