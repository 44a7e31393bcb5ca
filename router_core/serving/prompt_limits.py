"""Fit a chat into the model's context, without ever tokenizing much more than fits."""

import json
from collections.abc import Iterable
from dataclasses import replace

from router_core.backbone.prompts import Prompt, Prompter
from router_core.backbone.reshaping import Turn
from router_core.backbone.template import Tools
from router_core.inference.chat import SplitChat

_PIECE = 4096  # characters
_MARGIN = 1.1  # texts have a few more tokens alone, and in pieces, than inside their prompt


def without_hopeless_turns(prompter: Prompter, chat: SplitChat, tools: Tools, limit: int) -> SplitChat | None:
    """Leave out the old exchanges that certainly do not fit. None if the rest does not either."""
    history, question, later = chat
    system = [turn for turn in history if turn["role"] == "system"]
    listed = json.dumps(tools, ensure_ascii=False) if tools else ""
    room = _room_after(prompter, [question, listed, *map(_text, system + later)], int(_MARGIN * limit) + 16)
    if room < 0:
        return None
    start = len(history)
    for index, turn in reversed(list(enumerate(history))):
        if turn["role"] != "system" and (room := _room_after(prompter, [_text(turn)], room) - 1) < 0:
            kept = [turn for place, turn in enumerate(history) if place >= start or turn["role"] == "system"]
            return kept, question, later
        if turn["role"] == "user":
            start = index
    return chat


def fitted(
    prompter: Prompter, chat: SplitChat, tools: Tools, limit: int, roomy: int, turns: int
) -> Prompt | None:
    """Old exchanges are dropped down to `roomy` tokens. The rest may have up to `limit`."""
    history, question, later = chat
    prompt = prompter.chat(history, question, tools, later, roomy, turns)
    if prompt.cut and roomy < limit:
        system = [turn for turn in history if turn["role"] == "system"]
        prompt = replace(prompter.chat(system, question, tools, later, limit), dropped=prompt.dropped)
    return None if prompt.cut else prompt


def _text(turn: Turn) -> str:
    arguments = (
        json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in turn.get("tool_calls", ())
    )
    return "".join([turn["content"].strip(), *arguments])


def _room_after(prompter: Prompter, texts: Iterable[str], room: int) -> int:
    """Stops counting once the room is used up."""
    for piece in (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)):
        if (room := room - len(prompter.vocabulary.plain(piece))) < 0:
            break
    return room
