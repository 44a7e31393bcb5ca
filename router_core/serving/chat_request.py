"""Validate an OpenAI chat completion request and convert it to a `GenerationRequest`."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from router_core.engines import Service
from router_core.errors import InputError
from router_core.inference.chat import split_chat
from router_core.inference.request import GenerationRequest, forced_route

# Options that would change the reply but that no engine supports. Each maps to its no-op values, which are
# accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto",),
    "functions": ([],),
    "modalities": (["text"],),
}

_MAX_CHARACTERS_PER_TOKEN = 64  # on average; a longer question is rejected without tokenizing it

_Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class ApiError(Exception):
    """An error that is sent to the client in OpenAI's error format."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    model: str = Field(max_length=256)
    messages: list[dict[str, Any]] = Field(max_length=2048)
    tools: list[dict[str, Any]] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def read_request(body: bytes, service: Service) -> tuple[ChatRequest, GenerationRequest]:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        raise ApiError(400, "invalid_request", f"{param or 'The body'}: {fault['msg']}", param) from None
    for name, value in (request.model_extra or {}).items():
        if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
            raise ApiError(400, "unsupported_parameter", f"{name} is not supported.", name)

    try:
        route = forced_route(service.bundle, request.model)
    except InputError as error:
        raise ApiError(404, "model_not_found", str(error), "model") from None
    try:
        history, question, tool_turns = split_chat(request.messages)
        too_long = len(question) > _MAX_CHARACTERS_PER_TOKEN * service.prompter.max_tokens
        prompt = (
            None if too_long else service.prompter.chat(history, question, request.tools or [], tool_turns)
        )
    except InputError as error:
        raise ApiError(400, "invalid_request", str(error), "messages") from None
    if prompt is None or prompt.cut or len(prompt.ids) >= service.context:
        limit = min(service.prompter.max_tokens, service.context - 1)
        message = f"The prompt is longer than {limit} tokens, even without its earlier turns. Shorten it."
        raise ApiError(400, "context_length_exceeded", message, "messages")

    wanted = request.max_completion_tokens or request.max_tokens or service.max_reply_tokens
    limit = min(wanted, service.max_reply_tokens, service.context - len(prompt.ids))
    top_p = 1.0 if request.top_p is None else request.top_p
    return request, GenerationRequest(prompt, limit, route, request.temperature or 0.0, top_p, request.seed)
