"""A request and its reply as rows of a data file.

A row has a `prompt` and a `completion`, not one chat. Clients send a chat's earlier replies again with each
request, and those must not be learned once per request.
"""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from router_core.data.chats import read_turn
from router_core.data.fields import parse_row
from router_core.data.rows import MAX_CHARACTERS, TOO_LONG, within_limits
from router_core.errors import InputError
from router_core.serving.question import Json, Question
from router_core.serving.replies import Choice

Ending = Literal["cancelled", "error"]


@dataclass(frozen=True)
class LoggedRequest:
    api: str
    question: Question
    origin: Json
    """The route, the bundle's fingerprint and the number of dropped messages, as a reply has them."""
    id: str | None
    choices: list[Choice]
    ending: Ending | None
    started: float
    seconds: float

    def lines(self) -> bytes:
        """One line per choice. Raises `InputError` if a line would keep the whole file from being read."""
        lines = []
        for row in map(self._row, self.choices):
            lines.append(json.dumps(within_limits(row, "its row"), ensure_ascii=False) + "\n")
            if len(lines[-1]) > MAX_CHARACTERS:
                raise InputError(f"its row {TOO_LONG}")
        return "".join(lines).encode(errors="backslashreplace")  # in a JSON string, that is a valid escape

    def _row(self, choice: Choice) -> Json:
        question = self.question
        row: Json = {
            "id": self.id,
            "prompt": [*map(read_turn, question.messages)],
            "tools": [] if question.tool_choice.mode == "none" else question.tools,
            "completion": [_turn(choice)],
        }
        # Only inside `metadata` can no key be taken for a topic or a label.
        metadata = {
            "time": datetime.fromtimestamp(self.started, UTC).isoformat(timespec="milliseconds"),
            "api": self.api,
            "requested_model": question.model,
            **self.origin.get("route", dict.fromkeys(["expert", "expert_id", "confidence", "fallback"])),
            "system_fingerprint": self.origin["system_fingerprint"],
            "dropped_messages": self.origin["dropped_messages"],
            "finish_reason": choice.finish or self.ending,
            "seconds": round(self.seconds, 3),
        }
        keep = choice.finish in ("stop", "tool_calls") and _can_be_learned(row)
        return row | {"keep": keep, "metadata": metadata}


def _turn(choice: Choice) -> Json:
    turn: Json = {"role": "assistant", "content": choice.content}
    if choice.reasoning:
        turn["reasoning_content"] = choice.reasoning
    if choice.calls:
        turn["tool_calls"] = [call.as_json() for call in choice.calls]
    return turn


def _can_be_learned(row: Json) -> bool:
    """The server takes chats that are malformed as training data, and one such row would stop `train`."""
    columns = {"question": "prompt", "answer": "completion", "tools": "tools"}
    try:
        return bool(parse_row("", {field: {name: row[name]} for field, name in columns.items()}, {}).samples)
    except InputError:
        return False
