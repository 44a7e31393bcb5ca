"""Parse one chat turn in OpenAI's or ShareGPT's format. Its text is never interpreted."""

from collections.abc import Mapping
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
        turn["tool_calls"] = [read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError("each turn needs a `role` and a `content` that is text, or a list of text parts.")
    return {"role": role, "content": content, **turn}


def read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError("a tool call needs a `name`.")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    named = {"name": function["name"], "arguments": decoded(arguments)}
    return {
        **({"id": call["id"]} if call.get("id") is not None else {}),
        "type": "function",
        "function": named,
    }
