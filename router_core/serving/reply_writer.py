"""What the formats of a reply share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from openai.types import CompletionUsage

from router_core.inference.request import Logprobs, Route
from router_core.serving.answer import FinishReason, Piece, ToolCall
from router_core.serving.api_errors import ApiError
from router_core.serving.preparing import Prepared
from router_core.serving.question import Json, RequestBody


@dataclass
class ReplyChoice:
    """The sum of an answer's pieces so far."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish: FinishReason | None = None
    answer_confidence: float | None = None

    def add(self, piece: Piece) -> None:
        self.reasoning += piece.reasoning
        self.content += piece.content
        self.calls += piece.calls
        self.logprobs += piece.logprobs
        self.finish, self.answer_confidence = piece.finish, piece.answer_confidence

    def as_piece(self) -> Piece:
        return Piece(**vars(self))


class ReplyWriter(ABC):
    """A reply in one of OpenAI's formats. `opening`, `news`, `closing` and `failure` give its stream."""

    id_prefix: str

    def __init__(
        self, body: Any, prepared: Prepared, fingerprint: str, token_bytes: Callable[[int], bytes]
    ) -> None:
        self.prepared, self._token_bytes = prepared, token_bytes
        self.request: RequestBody = body
        self.choices = [ReplyChoice() for _ in range(prepared.question.choices)]
        self.id, self.created = secrets.token_hex(12), int(time.time())
        self.route: Route | None = None
        self.handover: str | None = None
        """Why the larger model answered, or `failed`."""
        self._origin, self.prompt_tokens = origin_of(prepared, fingerprint), len(prepared.prompt.ids)
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    @property
    def public_id(self) -> str:
        return self.id_prefix + self.id

    @property
    def answer_confidence(self) -> float | None:
        """The lowest of the choices that have ended."""
        known = (own.answer_confidence for own in self.choices)
        return min((value for value in known if value is not None), default=None)

    @property
    def origin(self) -> Json:
        """The fields that say who answered."""
        if self.route is None:
            return self._origin
        route = self.route.as_json() | {
            "answer_confidence": self.answer_confidence,
            "handover": self.handover,
        }
        return {"model": self.route.expert, **self._origin, "route": route}

    def replace(self, model: str, pieces: Sequence[Piece], usage: CompletionUsage | None) -> None:
        """With the whole answers of another model, which has read the whole chat."""
        self._origin |= {"model": model, "dropped_messages": 0}
        self.choices = [ReplyChoice() for _ in pieces]
        for choice, piece in zip(self.choices, pieces, strict=True):
            choice.add(piece)
        self.prompt_tokens, self.tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        read, written = usage and usage.prompt_tokens_details, usage and usage.completion_tokens_details
        self.cached_tokens = (read.cached_tokens or 0) if read else 0
        self.reasoning_tokens = (written.reasoning_tokens or 0) if written else 0

    def logprobs(self, places: Sequence[Logprobs]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return [
            entry(place.token, place.logprob) | {"top_logprobs": [entry(*one) for one in place.best.items()]}
            for place in places
        ]

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def news(self, number: int, piece: Piece) -> str:
        """The piece has already been added to that choice."""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...


def origin_of(prepared: Prepared, fingerprint: str) -> Json:
    return {"system_fingerprint": fingerprint, "dropped_messages": prepared.prompt.dropped}


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
