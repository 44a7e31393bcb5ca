"""What the formats of a reply share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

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

    def add(self, piece: Piece) -> None:
        self.reasoning += piece.reasoning
        self.content += piece.content
        self.calls += piece.calls
        self.logprobs += piece.logprobs
        self.finish = piece.finish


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
        self.origin = origin_of(prepared, fingerprint)
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    @property
    def public_id(self) -> str:
        return self.id_prefix + self.id

    def routed(self, route: Route) -> None:
        self.origin |= {"model": route.expert, "route": asdict(route)}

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
