"""POST /v1/chat/completions: its body, which /v1/route takes too, and its reply."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from router_core.bundle.manifest import AUTO
from router_core.serving.answer import Piece, ToolCall
from router_core.serving.api_errors import ApiError, invalid
from router_core.serving.question import Json, Question, RequestBody, as_response_format, schema_of
from router_core.serving.reply_writer import ReplyChoice, ReplyWriter, event


class ChatRequest(RequestBody):
    messages: list[Json] = Field(max_length=2048)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int | None = Field(default=None, ge=1, le=128)
    logprobs: bool | None = None
    response_format: Json | None = None

    def question(self) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "It needs logprobs to be true.")
        return Question(
            self.model,
            [*map(_for_templates, self.messages)],
            self.tools or [],
            self.choice_of_tools(),
            schema_of(self.response_format, "response_format"),
            self.sampling(bool(self.logprobs)),
            self.stops,
            self.max_completion_tokens or self.max_tokens,
            self.n or 1,
            cache_salt=self.hashed_salt,
            response_format=as_response_format(self.response_format),
        )


class RouteRequest(ChatRequest):
    model: str = Field(default=AUTO, max_length=256)


def _for_templates(message: Json) -> Json:
    """vLLM's clients send `reasoning`, which templates call `reasoning_content`. A result may be empty."""
    message = dict(message)
    thought = message.pop("reasoning", None)
    if (thought := message.pop("reasoning_content", None) or thought) and not isinstance(thought, str):
        raise invalid("messages", "A message's reasoning must be text.")
    if message.get("content") in (None, []):
        message["content"] = ""
    return message | {"reasoning_content": thought} if thought else message


class ChatWriter(ReplyWriter):
    id_prefix = "chatcmpl-"

    def whole(self) -> Json:
        choices = []
        for number, choice in enumerate(self.choices):
            message = {"role": "assistant", "content": choice.content or (None if choice.calls else "")}
            fields = _reasoning(choice) | ({"tool_calls": _calls(choice.calls)} if choice.calls else {})
            choices.append(self._choice(number, choice, message=message | fields))
        return self._body("chat.completion", choices=choices, usage=self._usage())

    def opening(self) -> str:
        start = {"role": "assistant", "content": ""}
        return "".join(self._chunk(number, Piece(), start) for number in range(len(self.choices)))

    def news(self, number: int, piece: Piece) -> str:
        delta = _reasoning(piece) | ({"content": piece.content} if piece.content else {})
        if piece.calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(_calls(piece.calls))]
        if not delta or not piece.finish:
            return self._chunk(number, piece, delta)
        unfinished = self._chunk(number, Piece(logprobs=piece.logprobs), delta)
        return unfinished + self._chunk(number, Piece(finish=piece.finish), {})

    def closing(self) -> str:
        usage = self._body("chat.completion.chunk", choices=[], usage=self._usage())
        wanted = (self.request.stream_options or {}).get("include_usage")
        return (event(usage) if wanted else "") + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(error.body)

    def _chunk(self, number: int, piece: Piece, delta: Json) -> str:
        return event(self._body("chat.completion.chunk", choices=[self._choice(number, piece, delta=delta)]))

    def _choice(self, number: int, part: Piece | ReplyChoice, **fields: Any) -> Json:
        asked = self.prepared.question.sampling.logprobs is not None
        logprobs = {"content": self.logprobs(part.logprobs), "refusal": None} if asked else None
        return {"index": number, **fields, "logprobs": logprobs, "finish_reason": part.finish}

    def _body(self, kind: str, **fields: Any) -> Json:
        return {"id": self.public_id, "object": kind, "created": self.created, **self.origin, **fields}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.tokens,
            "total_tokens": self.prompt_tokens + self.tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


def _reasoning(part: Piece | ReplyChoice) -> Json:
    """vLLM's name for it, and DeepSeek's. Clients read one or the other."""
    return dict.fromkeys(["reasoning", "reasoning_content"], part.reasoning) if part.reasoning else {}


def _calls(calls: Sequence[ToolCall]) -> list[Json]:
    return [call.as_json() for call in calls]
