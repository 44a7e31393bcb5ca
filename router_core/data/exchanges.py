"""Pick the assistant's turns that a chat gives as samples."""

from dataclasses import dataclass
from typing import Literal

from router_core.data.cells import as_json
from router_core.data.chats import Turn
from router_core.data.turns import Entry

Turns = Literal["all", "user", "last"]


@dataclass(frozen=True)
class Exchange:
    history: list[Turn]
    question: str
    tool_turns: list[Turn]
    reply: Turn

    @property
    def answer(self) -> str:
        calls = [call["function"] for call in self.reply.get("tool_calls", ())]
        return as_json(calls if len(calls) > 1 else calls[0]) if calls else self.reply["content"]

    @property
    def end(self) -> int:
        """The number of turns from the start of the chat up to and including the reply."""
        return len(self.history) + len(self.tool_turns) + 2


def exchanges(entries: list[Entry], which: Turns) -> tuple[list[Exchange], dict[int, str]]:
    """Return the replies to learn, and the reason for each reply that is left out, by its number."""
    turns = [entry.turn for entry in entries]
    found, left_out = [], {}
    asked, number = None, 0
    for index, entry in enumerate(entries):
        asked = index if entry.role == "user" else asked
        number += entry.role == "assistant"
        if entry.role != "assistant" or entry.in_prompt or (which != "all" and asked != index - 1):
            continue
        if entry.flag:
            left_out[number] = entry.flag
        elif asked is None:
            left_out[number] = "no user turn comes before it."
        elif not turns[asked]["content"].strip():
            left_out[number] = "the question is empty."
        elif entry.turn["content"].strip() or "tool_calls" in entry.turn:
            found.append(
                Exchange(turns[:asked], turns[asked]["content"], turns[asked + 1 : index], entry.turn)
            )
        elif "reasoning_content" in entry.turn:
            left_out[number] = "the reply has thinking, but no answer after it."
        else:
            left_out[number] = "the answer is empty."
    return found[-1:] if which == "last" else found, left_out
