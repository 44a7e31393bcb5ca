"""Parse and validate the chats that clients send."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.data.chats import read_turn
from router_core.errors import InputError

Chat = str | Sequence[Mapping[str, Any]]

_SURROGATE = re.compile("[\ud800-\udfff]")


def split_chat(chat: Chat) -> tuple[list[dict[str, Any]], str]:
    """Split a string, or a list of messages in OpenAI's format, into the earlier turns and the question."""
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("A prompt is a text, or a list of messages with `role` and `content`.")
    turns = [read_turn(message) for message in messages]
    if any(_SURROGATE.search(turn["content"]) for turn in turns):
        raise InputError("A prompt is not valid Unicode text: it contains an unpaired surrogate.")
    if not turns or turns[-1]["role"] != "user" or not turns[-1]["content"].strip():
        raise InputError("A prompt must end with a user message that is not empty, because routing uses it.")
    return turns[:-1], turns[-1]["content"]
