"""Ask a larger model, behind an OpenAI-compatible API, for the replies that the bundle should not give.

Its reply is fetched whole. So if it breaks off, nothing of it has reached the client.
"""

import asyncio
import json
import logging
from dataclasses import dataclass
from typing import Literal

import openai
from openai.types import CompletionUsage
from pydantic import BaseModel

from router_core.data.chats import read_turn
from router_core.endpoint.client import open_client
from router_core.endpoint.config import EndpointConfig
from router_core.serving.answer import Piece, ToolCall
from router_core.serving.question import Json, Question, RequestBody, function_of

logger = logging.getLogger(__name__)

# Only those that the client gave are passed on, because many models refuse all but their own defaults.
_PASSED_ON = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


@dataclass(frozen=True)
class LargerReply:
    choices: list[Piece]
    usage: CompletionUsage | None


def may_hand_over(question: Question) -> bool:
    """Token ids and their probabilities are those of our own model."""
    return question.sampling.logprobs is None and not question.sampling.logit_bias


class LargerModel:
    def __init__(self, config: EndpointConfig) -> None:
        self.name, self._config, self._client = config.model, config, open_client(config)

    async def ask(self, request: RequestBody, question: Question, max_tokens: int) -> LargerReply | None:
        """None if it fails. The log names only the kind of fault, because its text may hold the key."""
        body = _body(question) | request.model_dump(include=_PASSED_ON, exclude_none=True)
        try:
            async with asyncio.timeout(self._config.timeout):
                response = await self._client.chat.completions.with_raw_response.create(
                    model=self.name,
                    messages=[*map(_message, question.messages)],  # type: ignore[list-item]
                    max_completion_tokens=min(question.max_tokens or max_tokens, max_tokens),
                    extra_body=body,
                )
            return _read(_Completion.model_validate_json(response.content), question, body)
        except openai.APIStatusError as error:
            fault = f"it answered with status {error.status_code}"
        except (TimeoutError, openai.APITimeoutError):
            fault = f"it took more than {self._config.timeout:g} seconds"
        except openai.APIError:
            fault = "the connection failed"
        except (ValueError, RecursionError):
            fault = "its reply is a refusal, is empty, or does not fit the request"
        logger.warning("%s is not used for a request, because %s.", self.name, fault)
        return None


def _message(given: Json) -> Json:
    """With only the keys that OpenAI takes."""
    turn = read_turn(given)
    message: Json = {key: turn[key] for key in ("role", "content", "name", "tool_call_id") if key in turn}
    for call in turn.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        message.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": text}})
    return message


def _body(question: Question) -> Json:
    choice, body = question.tool_choice, Json()
    functions = [function_of(tool, "tools") for tool in question.tools]
    if functions := [own for own in functions if choice.names is None or own["name"] in choice.names]:
        named = {"type": "function", "function": {"name": functions[0]["name"]}}
        body["tools"] = [{"type": "function", "function": own} for own in functions]
        body["tool_choice"] = named if choice.mode == "named" else choice.mode
        body |= {} if choice.parallel else {"parallel_tool_calls": False}
    if question.response_format:
        body["response_format"] = question.response_format
    return body | ({"n": question.choices} if question.choices > 1 else {})


class _Function(BaseModel):
    name: str
    arguments: str


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: Literal["stop", "length", "tool_calls"]


class _Completion(BaseModel):
    """OpenAI's own types are either not checked, or ask for fields that other servers leave out."""

    choices: list[_Choice]
    usage: CompletionUsage | None = None


def _read(completion: _Completion, question: Question, sent: Json) -> LargerReply:
    """Raises `ValueError` for a reply that the client could not use. A schema is left to the larger model."""
    mode, pieces = question.tool_choice.mode, []
    callable_names = {tool["function"]["name"] for tool in sent.get("tools", ()) if mode != "none"}
    for choice in completion.choices:
        message, is_cut = choice.message, choice.finish_reason == "length"
        calls = [ToolCall(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        if not calls and (mode in ("required", "named") or not message.content):
            raise ValueError
        for call in calls:
            if call.name not in callable_names or not isinstance(json.loads(call.arguments), dict):
                raise ValueError
        if question.schema is not None and not calls and not is_cut:
            json.loads(message.content or "")
        pieces.append(
            Piece(
                message.reasoning or message.reasoning_content or "",
                message.content or "",
                calls if question.tool_choice.parallel else calls[:1],
                finish="length" if is_cut else "tool_calls" if calls else "stop",
            )
        )
    if len(pieces) != question.choices:
        raise ValueError
    return LargerReply(pieces, completion.usage)
