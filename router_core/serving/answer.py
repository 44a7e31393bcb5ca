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

from router_core.bundle.confidence import Calibration
from router_core.data.calls import Call, read_calls
from router_core.engines import Service
from router_core.inference.grammar import Grammar
from router_core.inference.request import Delta, Finish, GenerationRequest, Logprobs, Route, answer_confidence
from router_core.serving.preparing import Prepared
from router_core.serving.question import Json
from router_core.serving.reply_text import TextStream, Thought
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
    answer_confidence: float | None = None


class Answer:
    def __init__(
        self,
        service: Service,
        calibration: Calibration | None,
        prepared: Prepared,
        route: Route | None,
        number: int,
        observe: Callable[[Delta], None],
    ) -> None:
        """`number` counts the request's choices. `observe` sees every delta, even of a discarded draft."""
        self._service, self._prepared, self._route, self._observe = service, prepared, route, observe
        sampling = prepared.question.sampling
        seed = sampling.seed if not number or sampling.seed is None else (sampling.seed + number) % 2**63
        logprobs = 0 if sampling.logprobs is None and calibration else sampling.logprobs
        self._sampling = replace(sampling, seed=seed, logprobs=logprobs)
        self._calibration, self._logprob = calibration, 0.0
        self._logprobs: list[Logprobs] = []  # not sent yet
        self._thought = Thought(prepared.thought_is_open)
        self._prose = ""  # the draft's text that was sent
        self._redo: tuple[str, ...] = prepared.toolbox.names if prepared.toolbox.must_call else ()
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0
        self._runs = 0

    async def pieces(self) -> AsyncGenerator[Piece | None, None]:
        """None stands for tokens that give nothing to send yet."""
        prepared = self._prepared
        drafts = prepared.thinks or prepared.toolbox.finder or prepared.allows_prose
        for phase in [self._draft, self._constrained] if drafts else [self._constrained]:
            async with aclosing(phase()) as pieces:
                async for piece in pieces:
                    if piece.reasoning or piece.content or piece.finish:
                        sent, self._logprobs = self._logprobs, []
                        yield replace(piece, logprobs=sent, answer_confidence=self._confidence(piece.finish))
                    else:
                        yield None
                    if piece.finish:
                        return
            self._logprobs = []

    def _confidence(self, finish: FinishReason | None) -> float | None:
        """The tokens of a discarded draft count too, because a draft that breaks a rule is a bad sign."""
        if finish is None or self._route is None:
            return None
        return answer_confidence(self._route, self._calibration, self._logprob, finish)

    async def _draft(self) -> AsyncGenerator[Piece, None]:
        """Ends without a `finish` if the rest must be generated under a grammar."""
        prepared, finder = self._prepared, self._prepared.toolbox.finder
        stream, text = TextStream(self._service.prompter.text, prepared.question.stops), ""
        async with aclosing(self._generate(stream, [], None)) as steps:
            async for _ in steps:
                text, last = stream.text, bool(stream.finish)
                if prepared.thinks:
                    text, piece = self._think(stream)
                    yield piece
                    if not self._thought.over and not last:
                        continue
                sent = len(self._prose)
                end = finder.prose_end(text, sent, last) if finder else len(text)
                if prepared.allows_prose:
                    self._prose = text[:end]
                    yield Piece(content=text[sent:end])
                elif finder is None or text[:end].strip():
                    return
        for piece in await self._settle(text[len(self._prose) :], stream.finish):
            yield piece

    def _think(self, stream: TextStream) -> tuple[str, Piece]:
        """The text after the thinking, and the new thinking. A thought that never closes ends the answer."""
        thought, was_over = self._thought, self._thought.over
        reasoning, text = thought.add(stream.text, bool(stream.finish))
        if not was_over and (thought.closed or not thought.over):
            self.reasoning_tokens = len(stream.tokens)
        ends = not thought.over and (self._prepared.allows_prose or stream.finish == "length")
        return text, Piece(reasoning=reasoning, finish=stream.finish if ends else None)

    async def _settle(self, held: str, finish: Finish | None) -> list[Piece]:
        """The end of a draft. Its text was `held` back from the place where a call may begin."""
        toolbox, allows_prose = self._prepared.toolbox, self._prepared.allows_prose
        calls, prose = toolbox.finder.split(held) if toolbox.finder else ([], held)
        if not calls:
            return [Piece(content=held, finish=finish)] if allows_prose else []
        good = await asyncio.to_thread(list, filter(toolbox.accepts, calls))
        if not good and finish == "length":
            return [Piece(content=held, finish=finish)]
        pieces = []
        if allows_prose:
            pieces.append(Piece(content=prose if self._prose else prose.lstrip()))
            self._prose += pieces[0].content
        if good:
            pieces.append(self._calling(good if toolbox.choice.parallel else good[:1], finish))
        else:
            self._redo = (calls[0].name,)
        return pieces

    async def _constrained(self) -> AsyncGenerator[Piece, None]:
        prepared, toolbox, calling = self._prepared, self._prepared.toolbox, bool(self._redo)
        vocabulary = self._service.prompter.vocabulary
        said = self._thought.rewritten(vocabulary.escape) + vocabulary.escape(
            self._prose and f"{self._prose}\n"
        )
        written = (await asyncio.to_thread(vocabulary.encode, said))[0] if said else []
        written += toolbox.format.opening if calling else ()
        if len(written) >= prepared.max_tokens:
            self._route = self._route or await prepared.route(self._service.engine)
            self._observe(Delta(self._route, [], "length"))
            self.tokens = prepared.max_tokens
            yield Piece(finish="length")
            return
        grammar = await asyncio.to_thread(toolbox.grammar, self._redo) if calling else prepared.grammar
        stream = TextStream(self._service.prompter.text, [] if calling else prepared.question.stops)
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
        prepared, stops = self._prepared, self._service.prompter.stops
        prompt, limit = (
            replace(prepared.prompt, ids=prepared.prompt.ids + written),
            prepared.max_tokens - len(written),
        )
        if written and self._route is None:  # those tokens must not change the route
            self._route = await prepared.route(self._service.engine)
        request = GenerationRequest(
            prompt, limit, self._route, self._sampling, grammar, prepared.long, prepared.question.cache_salt
        )
        self._runs += 1
        async with aclosing(self._service.engine.stream(request)) as deltas:
            async for delta in deltas:
                self._route = delta.route
                if self._runs == 1:  # a second run finds what the first has just computed
                    self.cached_tokens = min(delta.cached_tokens, len(prepared.prompt.ids))
                self._observe(delta)
                text = stream.add(delta)
                self.tokens = len(written) + len(stream.tokens)
                self._logprob += sum(place.logprob for place in delta.logprobs)
                if prepared.question.sampling.logprobs is not None:
                    self._logprobs += [place for place in delta.logprobs if place.token not in stops]
                yield text
                if stream.finish and not delta.finish:
                    return

    def _calling(self, calls: list[Call], finish: str | None) -> Piece:
        whole = [ToolCall(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in calls]
        return Piece(calls=whole, finish="length" if finish == "length" else "tool_calls")
