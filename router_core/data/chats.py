"""Parse chat turns in OpenAI's or ShareGPT's format, and find the question/answer exchanges in them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from router_core.data.json_files import decoded
from router_core.errors import InputError

Turn = dict[str, Any]

_ROLE_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"),
    "tool": ("function", "function_response", "observation", "ipython"),
}
_ROLES = {name: role for role, others in _ROLE_ALIASES.items() for name in (role, *others)}


@dataclass(frozen=True)
class Exchange:
    history: list[Turn]
    question: str
    answer: str
    is_call: bool
    end: int
    """The number of turns from the start of the chat up to and including the answer."""


def read_turn(message: Any) -> Turn:
    """Convert one message to the format that chat templates expect."""
    if not isinstance(message, Mapping):
        raise InputError("each turn of a chat needs a `role` and a `content`.")
    # Drop empty fields: clients send `tool_calls: null`, and templates only check whether the key exists.
    turn = {key: value for key, value in message.items() if value not in (None, [])}
    speaker, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise InputError(f"a turn's role must be one of {', '.join(_ROLE_ALIASES)}, not {speaker!r}.")
    if speaker == "function_call":
        turn["tool_calls"], content = decoded(content), None
    if calls := turn.pop("tool_calls", turn.pop("function_call", None)):
        turn["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError("each turn needs a `role` and a `content` that is text, or a list of text parts.")
    return {"role": role, "content": content, **turn}


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError("a tool call needs a `name`.")
    named = {
        "name": function["name"],
        "arguments": decoded(function.get("arguments", function.get("parameters")) or {}),
    }
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": named}


def exchanges(turns: list[Turn]) -> Iterator[Exchange]:
    """Yield each user turn with its reply. Replies with OpenAI's `weight: 0` (do not train) are skipped."""
    for index, (user_turn, reply) in enumerate(pairwise(turns)):
        if (user_turn["role"], reply["role"]) == ("user", "assistant") and reply.get("weight") != 0:
            calls = [call["function"] for call in reply.get("tool_calls", ())]
            answer = (
                json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
                if calls
                else reply["content"]
            )
            if user_turn["content"].strip() and answer.strip():
                yield Exchange(turns[:index], user_turn["content"], answer, bool(calls), index + 2)
