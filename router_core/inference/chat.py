"""Parse and validate the chats that clients send."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.data.chats import Turn, read_turn
from router_core.data.sample import Sample
from router_core.errors import InputError

Chat = str | Sequence[Mapping[str, Any]]
SplitChat = tuple[list[Turn], str, list[Turn]]

_SURROGATE = re.compile("[\ud800-\udfff]")


def split_chat(chat: Chat, any_ending: bool = False) -> SplitChat:
    """Split a text or OpenAI's messages into the earlier turns, the question, and the turns after it.

    The question is the last user turn. With `any_ending`, as in OpenAI's API, it is the last one with text,
    or else the last system turn.
    """
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    if not isinstance(messages, Sequence) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError("A prompt is a text, or a list of messages with `role` and `content`.")
    turns = [read_turn(message) for message in messages]
    _check_unicode(turns)
    asked = [index for index, turn in enumerate(turns) if turn["role"] == "user" and turn["content"].strip()]
    told = [index for index, turn in enumerate(turns) if turn["role"] == "system" and turn["content"].strip()]
    if not asked and not (any_ending and (asked := told)):
        raise InputError("A prompt needs a user message that is not empty, because routing uses it.")
    last = asked[-1]
    later = [turn["role"] for turn in turns[last + 1 :]]
    if later and not any_ending and (later[-1] != "tool" or "user" in later):
        raise InputError(
            "A prompt must end with a user message that is not empty, or with a tool's result after one."
        )
    return turns[:last], turns[last]["content"], turns[last + 1 :]


def as_sample(chat: SplitChat, tools: list[dict[str, Any]]) -> Sample:
    """A sample without an answer."""
    history, question, tool_turns = chat
    _check_unicode(tools)
    return Sample(question, "", history=history, tools=tools, tool_turns=tool_turns)


def _check_unicode(value: object) -> None:
    if _SURROGATE.search(json.dumps(value, ensure_ascii=False, default=str)):
        raise InputError("A prompt is not valid Unicode text: it contains an unpaired surrogate.")
