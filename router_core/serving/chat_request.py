"""The body of POST /v1/chat/completions, and of POST /v1/route."""

from pydantic import Field

from router_core.bundle.manifest import AUTO
from router_core.serving.api_errors import invalid
from router_core.serving.question import Json, Question, RequestBody, schema_of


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
