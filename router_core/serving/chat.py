"""Chats as clients write them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.errors import InputError

Chat = str | Sequence[Mapping[str, Any]]

_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def split_chat(chat: Chat) -> tuple[list[dict[str, Any]], str]:
    """The earlier turns and the question of a text, or of messages in OpenAI's shape."""
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("A prompt is a text, or a list of messages with `role` and `content`.")
    turns = [_turn(message) for message in messages]
    if not turns or turns[-1]["role"] != "user" or not turns[-1]["content"].strip():
        raise InputError("A prompt must end with a user message that is not empty: that is what is routed.")
    return turns[:-1], turns[-1]["content"]


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"A message's role must be one of {', '.join(_ROLES)}.")
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError("A message's content must be text, or a list of text parts.")
    if _SURROGATE.search(content):
        raise InputError("A prompt is not valid Unicode text: it has half of a surrogate pair.")
    # Clients send back `tool_calls: null`, and templates test only whether such a key is there.
    given = {key: value for key, value in message.items() if value not in (None, [])}
    return {**given, "role": _ROLES[role], "content": content}
