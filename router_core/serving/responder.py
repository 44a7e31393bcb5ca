"""Give one request its reply: from the bundle, or from the larger model if the bundle is unsure."""

import asyncio
import json
import time
from contextlib import aclosing

from router_core.inference.request import Delta, Route, is_calibrated
from router_core.serving.answer import Answer, Piece
from router_core.serving.connection import Connection
from router_core.serving.handover import LargerModel, may_hand_over
from router_core.serving.metrics import Metrics
from router_core.serving.reply_writer import ReplyWriter
from router_core.serving.served import ServedBundle


class _Far(Exception):
    """Stops the generation after the prefill."""

    def __init__(self, route: Route) -> None:
        self.route = route


class Responder:
    """A stream gets each piece as it comes, unless the answer may still be replaced."""

    def __init__(
        self,
        served: ServedBundle,
        larger: LargerModel | None,
        metrics: Metrics,
        connection: Connection,
        writer: ReplyWriter,
        started: float,
    ) -> None:
        self._served, self._metrics, self._connection, self._writer = served, metrics, connection, writer
        prepared = writer.prepared
        self._larger = larger if prepared.forced is None and may_hand_over(prepared.question) else None
        self._started, self._sending, self._holding = started, asyncio.Lock(), False

    async def run(self) -> None:
        writer, prepared = self._writer, self._writer.prepared
        route = prepared.forced
        if route is None and (prepared.long or prepared.question.choices > 1):
            route = await prepared.route(self._served.service.engine)
        try:
            await self._generate(route)
        except _Far as far:
            if not await self._hand_over("far"):
                await self._generate(far.route)
        else:
            if self._holding and (writer.answer_confidence or 0) < self._served.threshold:
                await self._hand_over("unsure")

        if not writer.request.stream:  # with logprobs, the body can have many megabytes
            await self._connection.send_json(await asyncio.to_thread(lambda: json.dumps(writer.whole())))
            return
        for number, choice in enumerate(writer.choices if self._holding else ()):
            await self._stream(number, choice.as_piece())
        await self._connection.send_events(writer.closing(), last=True)

    async def _generate(self, route: Route | None) -> None:
        served, prepared = self._served, self._writer.prepared
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(prepared.question.choices):
                    answer = Answer(
                        served.service, served.calibration, prepared, route, number, self._observe
                    )
                    tasks.create_task(self._follow(number, answer))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _hand_over(self, reason: str) -> bool:
        """Whether the larger model has answered."""
        larger, writer, self._larger = self._larger, self._writer, None
        assert larger
        limit = self._served.service.max_reply_tokens
        reply = await larger.ask(writer.request, writer.prepared.question, limit)
        self._metrics.handovers.labels(reason, "answered" if reply else "failed").inc()
        writer.handover = reason if reply else "failed"
        if reply:
            writer.replace(larger.name, reply.choices, reply.usage)
            self._holding = True
        return reply is not None

    async def _follow(self, number: int, answer: Answer) -> None:
        async with aclosing(answer.pieces()) as pieces:
            async for piece in pieces:
                if piece:
                    self._writer.choices[number].add(piece)
                if self._writer.request.stream and not self._holding:
                    await self._stream(number, piece)
        self._writer.tokens += answer.tokens
        if number == 0:
            self._writer.cached_tokens = answer.cached_tokens
        self._writer.reasoning_tokens += answer.reasoning_tokens

    async def _stream(self, number: int, piece: Piece | None) -> None:
        """Nothing is sent before the first token, because the expert is not known until then."""
        async with self._sending:
            opening = "" if self._connection.streaming else self._writer.opening()
            if events := opening + (self._writer.news(number, piece) if piece else ""):
                await self._connection.send_events(events)

    def _observe(self, delta: Delta) -> None:
        metrics, prepared, route = self._metrics, self._writer.prepared, delta.route
        metrics.tokens.labels("completion").inc(len(delta.tokens))
        if self._writer.route is None:
            self._writer.route = route
            reason = "forced" if prepared.forced else "fallback" if route.fallback else "routed"
            metrics.routes.labels(route.expert, reason).inc()
            if not prepared.forced:
                metrics.confidence.labels(route.expert).observe(route.confidence)
            metrics.tokens.labels("prompt").inc(len(prepared.prompt.ids))
            metrics.first_token.observe(time.perf_counter() - self._started)
        if self._larger and route.fallback:
            raise _Far(route)
        self._holding = self._larger is not None and is_calibrated(route, self._served.calibration)
