"""What a client asks for, in a form that does not depend on the API that it used."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from router_core.inference.request import Sampling
from router_core.serving.api_errors import ApiError, invalid, unsupported

Json = dict[str, Any]
_Stop = Annotated[str, StringConstraints(max_length=256)]
_TokenId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required", "named"] = "auto"
    names: list[str] | None = None
    """The tools that may be called. Default: all."""
    parallel: bool = True


@dataclass(frozen=True)
class Question:
    model: str
    messages: list[Json]
    tools: list[Json]
    tool_choice: ToolChoice
    schema: Json | None
    """The JSON schema that the reply's text must follow."""
    sampling: Sampling
    stops: list[str]
    max_tokens: int | None
    choices: int = 1
    may_drop_turns: bool = True
    messages_field: str = "messages"
    """For errors: the API's name for the messages."""
    schema_field: str = "response_format"
    cache_salt: str = ""
    response_format: Json | None = None
    """If there is a `schema`: the whole option, as chat completions write it."""


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["loc"]:
                raise invalid(str(fault["loc"][0]), fault["msg"]) from None
            raise ApiError(400, "invalid_request", f"The body: {fault['msg']}") from None


class RequestBody(Body):
    """The fields that chat completions and responses share."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(max_length=256)
    tools: list[Json] | None = Field(default=None, max_length=512)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=1024)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)

    def question(self) -> Question:
        raise NotImplementedError

    @property
    def stops(self) -> list[str]:
        return [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or [])]

    @property
    def hashed_salt(self) -> str:
        """vLLM takes only short salts, and not every character."""
        return hashlib.sha256(self.cache_salt.encode()).hexdigest() if self.cache_salt else ""

    @property
    def other_options(self) -> Json:
        return (self.stream_options or {}) | (self.model_extra or {})

    def sampling(self, logprobs: bool) -> Sampling:
        penalties = {"presence_penalty", "frequency_penalty", "repetition_penalty"}
        return Sampling(
            **self.model_dump(include={"temperature", "top_p", "min_p", *penalties}, exclude_none=True),
            seed=None if self.seed == -1 else self.seed,  # as in vLLM
            top_k=max(self.top_k or 0, 0),
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()} or None,
            logprobs=(self.top_logprobs or 0) if logprobs else None,
        )

    def choice_of_tools(self) -> ToolChoice:
        given, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        names = None
        if isinstance(given, dict) and given.get("type") == "allowed_tools":
            allowed = given.get("allowed_tools", given)
            if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
                raise invalid("tool_choice", "allowed_tools needs a `mode` and a list of `tools`.")
            names = [function_of(tool, "tool_choice")["name"] for tool in allowed["tools"]]
            given = str(allowed.get("mode", "auto"))
        if isinstance(given, dict):
            return ToolChoice("named", [function_of(given, "tool_choice")["name"]], False)
        if given not in ("none", "auto", "required"):
            raise invalid("tool_choice", "It must be none, auto, required, or name a function.")
        return ToolChoice(given, names, parallel)  # type: ignore[arg-type]


def function_of(tool: Any, param: str) -> Json:
    """Chat completions wrap a function's fields in `function`. Responses do not."""
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise unsupported(param, f"Only functions can be called, not tools of type {tool['type']!r}.")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise invalid(param, "A function needs a `name`.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise invalid(param, f"The parameters of {function['name']!r} must be a JSON schema.")
    return function


def schema_of(format: Any, param: str) -> Json | None:
    kind = format.get("type") if isinstance(format, dict) else None
    if format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise invalid(param, "Its type must be text, json_object or json_schema.")
    holder = format.get("json_schema", format)
    if not isinstance(holder, dict) or not isinstance(holder.get("schema"), dict):
        raise invalid(param, "json_schema needs a `schema`.")
    return holder["schema"]


def as_response_format(format: Any) -> Json | None:
    """For a format that `schema_of` has accepted. Only chat completions wrap its fields in `json_schema`."""
    if not format or format["type"] != "json_schema":
        return format if format and format["type"] == "json_object" else None
    fields = {key: value for key, value in format.get("json_schema", format).items() if key != "type"}
    return {"type": "json_schema", "json_schema": {"name": "reply", **fields}}
