"""Generate one choice of a reply: its thinking, then its text or its calls.

A grammar would forbid thinking, and a free choice between text and calls. So those are generated freely.
If what follows breaks a rule of the request, it is generated again, under a grammar and after the thinking.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Literal

from router_core.data.calls import Call, read_calls
from router_core.engines import Service
from router_core.inference.grammar import Grammar
from router_core.inference.request import Delta, GenerationRequest, Logprobs, Route
from router_core.serving.jobs import Job
from router_core.serving.question import Json
from router_core.serving.text_stream import TextStream
from router_core.serving.thought import Thought
from router_core.serving.toolbox import is_sendable

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")

    def as_json(self) -> Json:
        """As a chat's message has it."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Piece:
    """What is new in an answer. Calls come whole, in the last piece."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprobs] = ()
    finish: FinishReason | None = None


class Answer:
    def __init__(
        self, service: Service, job: Job, route: Route | None, number: int, observe: Callable[[Delta], None]
    ) -> None:
        """`number` counts the request's choices. `observe` sees every delta, even of a discarded draft."""
        self._service, self._job, self._route, self._observe = service, job, route, observe
        sampling = job.question.sampling
        seed = sampling.seed if not number or sampling.seed is None else (sampling.seed + number) % 2**63
        self._sampling = replace(sampling, seed=seed)
        self._logprobs: list[Logprobs] = []  # not sent yet
        self._thought = Thought(job.thought_is_open)
        self._prose = ""  # the draft's text that was sent
        self._redo: tuple[str, ...] = job.toolbox.names if job.toolbox.must_call else ()
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0
        self._runs = 0

    async def pieces(self) -> AsyncGenerator[Piece | None, None]:
        """None stands for tokens that give nothing to send yet."""
        job = self._job
        may_call = job.toolbox.names and job.toolbox.choice.mode != "named"
        constrained = job.grammar or job.toolbox.must_call
        for phase in [self._draft] * bool(job.thinks or may_call or not constrained) + [self._constrained]:
            async with aclosing(phase()) as pieces:
                async for piece in pieces:
                    if piece.reasoning or piece.content or piece.finish:
                        sent, self._logprobs = self._logprobs, []
                        yield replace(piece, logprobs=sent)
                    else:
                        yield None
                    if piece.finish:
                        return
            self._logprobs = []

    async def _draft(self) -> AsyncGenerator[Piece, None]:
        """Ends without a `finish` if the rest must be generated under a grammar."""
        job, toolbox = self._job, self._job.toolbox
        thought = self._thought if job.thinks and not job.raw else None
        finder = None if job.raw or toolbox.choice.mode == "named" else toolbox.finder
        stream = TextStream(self._service.prompter.text, job.question.stops)
        allows_prose, text = not (job.grammar or toolbox.must_call), ""
        async with aclosing(self._generate(stream, [], None)) as steps:
            async for _ in steps:
                text, last = stream.text, bool(stream.finish)
                if thought:
                    was_over = thought.over
                    reasoning, text = thought.add(text, last)
                    if not was_over and (thought.closed or not thought.over):
                        self.reasoning_tokens = len(stream.tokens)
                    yield Piece(reasoning=reasoning)
                    if not thought.over and not last:
                        continue
                    if not thought.over and (allows_prose or stream.finish == "length"):
                        yield Piece(finish=stream.finish)
                sent = len(self._prose)
                end = finder.prose_end(text, sent, last) if finder else len(text)
                if allows_prose:
                    self._prose = text[:end]
                    yield Piece(content=text[sent:end])
                elif finder is None or text[:end].strip():
                    return

        held = text[len(self._prose) :]
        calls, prose = finder.split(held) if finder else ([], held)
        good = await asyncio.to_thread(list, filter(toolbox.accepts, calls)) if calls else []
        if calls and (good or stream.finish != "length") and allows_prose:
            self._prose += (prose := prose if self._prose else prose.lstrip())
            yield Piece(content=prose)
        if good:
            yield self._calling(good if toolbox.choice.parallel else good[:1], stream.finish)
        elif calls and stream.finish != "length":
            self._redo = (calls[0].name,)
        elif allows_prose or calls:
            yield Piece(content=held, finish=stream.finish)

    async def _constrained(self) -> AsyncGenerator[Piece, None]:
        job, toolbox, calling = self._job, self._job.toolbox, bool(self._redo)
        vocabulary = self._service.prompter.vocabulary
        said = self._thought.rewritten(vocabulary.escape) + vocabulary.escape(
            self._prose and f"{self._prose}\n"
        )
        written = (await asyncio.to_thread(vocabulary.encode, said))[0] if said else []
        written += toolbox.format.opening if calling else ()
        if len(written) >= job.max_tokens:
            self._route = self._route or await self._service.engine.route(job.routed_by)
            self._observe(Delta(self._route, [], "length"))
            self.tokens = job.max_tokens
            yield Piece(finish="length")
            return
        grammar = await asyncio.to_thread(toolbox.grammar, self._redo) if calling else job.grammar
        stream = TextStream(self._service.prompter.text, [] if calling else job.question.stops)
        async with aclosing(self._generate(stream, written, grammar)) as steps:
            async for text in steps:
                yield Piece() if calling else Piece(content=text, finish=stream.finish)
        if calls := [c for c in read_calls(stream.text, toolbox.tools) if is_sendable(c)]:
            yield self._calling(calls[:1], "stop")
        else:
            yield Piece(content=stream.text, finish=stream.finish)

    async def _generate(
        self, stream: TextStream, written: list[int], grammar: Grammar | None
    ) -> AsyncGenerator[str, None]:
        """Continue the reply after the `written` tokens, and yield its new text."""
        job, stops = self._job, self._service.prompter.stops
        prompt, limit = replace(job.prompt, ids=job.prompt.ids + written), job.max_tokens - len(written)
        if written and self._route is None:  # those tokens must not change the route
            self._route = await self._service.engine.route(job.routed_by)
        request = GenerationRequest(prompt, limit, self._route, self._sampling, grammar, job.long)
        self._runs += 1
        async with aclosing(self._service.engine.stream(request)) as deltas:
            async for delta in deltas:
                self._route = delta.route
                if self._runs == 1:  # a second run finds what the first has just computed
                    self.cached_tokens = min(delta.cached_tokens, len(job.prompt.ids))
                self._observe(delta)
                text = stream.add(delta)
                self.tokens = len(written) + len(stream.tokens)
                self._logprobs += [place for place in delta.logprobs if place.token not in stops]
                yield text
                if stream.finish and not delta.finish:
                    return

    def _calling(self, calls: list[Call], finish: str | None) -> Piece:
        whole = [ToolCall(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls]
        return Piece(calls=whole, finish="length" if finish == "length" else "tool_calls")
