"""Parse and validate the chats that clients send."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.data.chats import read_turn
from router_core.errors import InputError

Chat = str | Sequence[Mapping[str, Any]]

_SURROGATE = re.compile("[\ud800-\udfff]")


def split_chat(chat: Chat) -> tuple[list[dict[str, Any]], str, list[dict[str, Any]]]:
    """Split a text or OpenAI's messages into the earlier turns, the question, and the tool turns after it."""
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("A prompt is a text, or a list of messages with `role` and `content`.")
    turns = [read_turn(message) for message in messages]
    if any(_SURROGATE.search(turn["content"]) for turn in turns):
        raise InputError("A prompt is not valid Unicode text: it contains an unpaired surrogate.")
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None or turns[-1]["role"] not in ("user", "tool") or not turns[last]["content"].strip():
        raise InputError(
            "A prompt must end with a user message that is not empty, because routing uses it, "
            "or with a tool's result after such a message."
        )
    return turns[:last], turns[last]["content"], turns[last + 1 :]
