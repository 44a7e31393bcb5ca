"""Put a row of any shape together as one chat, and mark the turns that are only its prompt."""

import re
from dataclasses import dataclass, replace
from typing import Any

from router_core.data.cells import (
    Cells,
    as_text,
    ignore_hint,
    is_blank,
    is_missing,
    structure,
    value_of,
    without_nulls,
)
from router_core.data.flag_columns import is_feedback
from router_core.data.leftovers import Leftovers
from router_core.data.prefixes import shared_length
from router_core.data.rows import NoSample
from router_core.data.tool_tags import Tool
from router_core.data.tool_use import read_tools, with_calls, with_listed_tools
from router_core.data.transcripts import is_segments, segment_turns, transcript
from router_core.data.turns import Entry, assistant_turn, is_chat, joined, plain_text, read_turns
from router_core.errors import InputError

_SAME = "the chosen reply is the same as the rejected one."
_UP_TO_A_WORD = re.compile(r".*[\s。！？，：]", re.DOTALL)


@dataclass(frozen=True)
class RowChat:
    entries: list[Entry]
    tools: list[Tool]
    shape: str
    """The kind of row, in a few words. Empty for a plain question and answer."""
    unread: set[str]


def read_chat(cells: Cells, bare_calls: bool, leftovers: Leftovers | None = None) -> RowChat:
    tools, (entries, shape) = read_tools(value_of(cells, "tools")), _entries(cells)
    earlier = read_turns("history", value_of(cells, "history")) if "history" in cells else []
    if "system" in cells and (text := plain_text("system", value_of(cells, "system"))):
        system = Entry({"role": "system", "content": text})
        if system.turn not in [entry.turn for entry in (earlier + entries)[:1]]:
            earlier.insert(0, system)
    entries = _as_prompt(earlier) + entries
    unread = {name for entry in entries for name in entry.unread}
    if not is_missing(thinking := value_of(cells, "reasoning")):
        entries = _with_reasoning(entries, plain_text("reasoning", thinking))
    if leftovers:
        entries = [replace(entry, turn=leftovers.of_turn(entry.turn)) for entry in entries]
        tools = without_nulls(tools) if leftovers.nulls else tools
    entries, tools = with_listed_tools(entries, tools)
    return RowChat(with_calls(entries, tools, bare_calls), tools, shape, unread)


def _entries(cells: Cells) -> tuple[list[Entry], str]:
    message = structure(value_of(cells, "message"))
    answer = message if is_chat(message) else value_of(cells, "answer")
    rejected = value_of(cells, "rejected")
    feedback = any(map(is_feedback, cells.get("keep", {})))
    shape = "replies marked good or bad: the good ones" if feedback else ""
    shape = "preference pair: only the chosen reply is learned" if rejected is not None else shape
    if "messages" in cells:
        prompt, style = _chat(cells)
        shape = shape or f"chat in `{next(iter(cells['messages']))}` ({style})"
        if answer is None and rejected is not None:
            raise NoSample("the chosen reply is empty.")
        if answer is None or ("rejected" not in cells and prompt and prompt[-1].role == "assistant"):
            return _last_reply(prompt) if feedback or value_of(cells, "choices") else prompt, shape
    else:
        prompt = _prompt(cells)
        shape = shape or ("prompt and completion as turns" if len(prompt) > 1 else "")
    if "tool_turns" in cells:
        prompt += read_turns("tool_turns", value_of(cells, "tool_turns"))
    if prompt or rejected is None or is_chat(structure(answer)) or transcript(answer):
        return _completed(prompt, answer, rejected), shape
    question, answer = _split_shared_text(as_text(answer), as_text(rejected))
    return _completed([_user(question)], answer, None), shape


def _chat(cells: Cells) -> tuple[list[Entry], str]:
    """The turns in the `messages` field, and the name of their format."""
    found = structure(value_of(cells, "messages"))
    if is_segments(found):
        found, style = segment_turns(found), "labelled segments"
    elif turns := transcript(found):
        found, style = turns, "text with speakers' names"
    else:
        first_turn = found[0] if isinstance(found, list) and found else None
        style = "ShareGPT" if isinstance(first_turn, dict) and "from" in first_turn else "OpenAI"
    entries = read_turns("messages", found)
    first = next((index for index, entry in enumerate(entries) if entry.role == "user"), None)
    if first is not None and (context := _text(cells, "context")):
        turn = entries[first].turn
        entries[first] = Entry(turn | {"content": joined(context, turn["content"])})
    return entries, style


def _prompt(cells: Cells) -> list[Entry]:
    """The question's turns. Empty if the row has no question, because its reply includes the prompt."""
    filled = [value for value in cells.get("question", {}).values() if not is_blank(value)]
    if len(filled) == 1:
        if is_chat(found := structure(filled[0])):
            return read_turns("the question", found)
        if (turns := transcript(found)) and turns[-1] == {"role": "assistant", "content": ""}:
            return read_turns("the question", turns[:-1])
    return [_user(_text(cells, "question"))] if "question" in cells else []


def _text(cells: Cells, field: str) -> str:
    texts: list[str] = []
    for column, value in cells.get(field, {}).items():
        passages = value if isinstance(value, list) else [value]
        if any(isinstance(passage, list | dict) for passage in passages):
            raise InputError(
                f"{column!r} is neither text nor a chat. Name the question's columns with "
                f"--column question=NAME. Is it a passage? {ignore_hint('context')}"
            )
        texts += map(as_text, passages)
    return joined(*texts)


def _completed(prompt: list[Entry], answer: Any, rejected: Any) -> list[Entry]:
    """Join a prompt and its reply. The reply may be a whole chat that repeats the prompt."""
    may_be_chat = not prompt or rejected is not None
    reply, other = _reply(answer, may_be_chat), _reply(rejected, may_be_chat) if rejected is not None else []
    if reply == other:
        raise NoSample(_SAME)
    if _repeats(prompt, reply):
        system = [entry for entry in prompt[:1] if entry.role == "system" and reply[0].role != "system"]
        if not any(entry.role == "user" for entry in other):
            return system + _last_reply(reply)
        shared = shared_length(reply, other)
        return system + _as_prompt(reply[:shared]) + reply[shared:]
    if prompt and prompt[-1].role == "assistant":
        if prompt[-1] not in reply[:1] + other[:1]:
            raise NoSample("the prompt ends with an assistant's turn, so the reply answers no question.")
        prompt = prompt[:-1]
    return _as_prompt(prompt) + reply


def _reply(value: Any, may_be_transcript: bool) -> list[Entry]:
    if is_chat(found := structure(value)):
        return read_turns("the answer", found)
    if may_be_transcript and (turns := transcript(value)):
        return read_turns("the answer", turns)
    return [Entry(assistant_turn(as_text(value)))]


def _repeats(prompt: list[Entry], reply: list[Entry]) -> bool:
    """Whether the reply is a whole chat, which has the prompt's first question in it."""
    asked = next((entry.turn["content"].strip() for entry in prompt if entry.role == "user"), "")
    questions = [entry.turn["content"] for entry in reply if entry.role == "user"]
    continues = bool(reply and prompt) and reply[0].role == "assistant" and prompt[0].role != "assistant"
    return not continues and any(asked in question for question in questions)


def _split_shared_text(chosen: str, rejected: str) -> tuple[str, str]:
    """Without a prompt column, the words that both texts start with are the prompt."""
    if chosen == rejected:
        raise NoSample(_SAME)
    if not (shared := _UP_TO_A_WORD.match(chosen[: shared_length(chosen, rejected)])):
        raise InputError(
            "the chosen and the rejected text do not start with the same prompt. Add a `prompt` column, "
            "or name it with --column question=NAME."
        )
    return shared[0].strip(), chosen[shared.end() :].strip()


def _user(text: str) -> Entry:
    return Entry({"role": "user", "content": text})


def _as_prompt(entries: list[Entry]) -> list[Entry]:
    return [replace(entry, in_prompt=True) for entry in entries]


def _last_reply(entries: list[Entry]) -> list[Entry]:
    """Mark everything as prompt, except the assistant's last turn and any that it directly follows."""
    start = max((index for index, entry in enumerate(entries) if entry.role == "assistant"), default=0)
    while start and entries[start - 1].role == "assistant":
        start -= 1
    return _as_prompt(entries[:start]) + entries[start:]


def _with_reasoning(entries: list[Entry], thinking: str) -> list[Entry]:
    """Add the text of a reasoning column to the last reply."""
    replies = [index for index, entry in enumerate(entries) if entry.role == "assistant"]
    if thinking and replies:
        last = entries[replies[-1]]
        untagged = assistant_turn(thinking).get("reasoning_content", thinking.strip())
        both = dict.fromkeys([untagged, last.turn.get("reasoning_content", "")])
        entries[replies[-1]] = replace(last, turn=last.turn | {"reasoning_content": joined(*both)})
    return entries
