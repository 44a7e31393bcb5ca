"""Read the turns of a chat in a data file, with their content parts, thinking and training flags."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from router_core.data.cells import as_text, is_blank, nested, structure
from router_core.data.chats import Turn, read_call, read_turn
from router_core.data.flags import FLAG_KEYS, reply_flag
from router_core.data.parts import THINKING_KEYS, check_no_media, of_type, read_parts
from router_core.data.reasoning import split_reasoning
from router_core.data.tool_tags import split_calls
from router_core.errors import InputError

_SPEAKERS = {
    "function_call": "call",
    "tool_call": "call",
    "tool_response": "tool",
    "function_response": "tool",
}
_HARMONY_TOOL = "functions."
_HARMONY_KEYS = {"channel", "recipient", "content_type"}
_BODIES = ("content", "value", "tool_calls", "function_call")


@dataclass(frozen=True)
class Entry:
    """A turn in the shape that chat templates expect, and whether to learn it."""

    turn: Turn
    flag: str | None = None
    """If the file marks the turn as not to be learned, the reason to report."""
    in_prompt: bool = False
    """Whether the turn only leads up to the reply that the row is about."""

    @property
    def role(self) -> str:
        return self.turn["role"]


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return {"from", "value"} <= value.keys() or ("role" in value and any(key in value for key in _BODIES))


def is_chat(value: Any) -> bool:
    """Whether a parsed value is a turn or a list of turns."""
    return is_turn(value) or (isinstance(value, list) and bool(value) and all(map(is_turn, value)))


def read_turns(field: str, value: Any) -> list[Entry]:
    """Parse a list of turns. An item may also be a [question, answer] pair, as in Alpaca's histories."""
    found = structure(value)
    entries: list[Entry] = []
    for item in map(structure, [found] if is_turn(found) else nested(field, found, list)):
        if isinstance(item, list) and len(item) == 2:
            entries += _entries({"role": "user", "content": item[0]})
            entries += _entries({"role": "assistant", "content": item[1]})
        else:
            entries += _entries(item)
    return _with_thinking([e for e in entries if e.role != "system" or e.turn["content"].strip()])


def _with_thinking(entries: list[Entry]) -> list[Entry]:
    """A turn that has only thinking, such as Harmony's analysis, becomes part of the reply after it."""
    done: list[Entry] = []
    for entry in entries:
        last = done[-1].turn if done and entry.role == "assistant" else {}
        if "reasoning_content" in last and "tool_calls" not in last and not last["content"].strip():
            thinking = joined(last["reasoning_content"], entry.turn.get("reasoning_content", ""))
            entry = Entry(entry.turn | {"reasoning_content": thinking}, done.pop().flag or entry.flag)
        done.append(entry)
    return done


def assistant_turn(text: str, thinking: str = "", calls: list[Any] | None = None) -> Turn:
    """Build an assistant's turn. Thinking between tags in `text` moves to its own key."""
    tagged, text = split_reasoning(text)
    turn: Turn = {"role": "assistant", "content": text}
    if calls:
        turn["tool_calls"] = [_with_arguments(read_call(structure(call))) for call in calls]
    if thinking := joined(*dict.fromkeys([thinking.strip(), tagged])):
        turn["reasoning_content"] = thinking
    return turn


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], structure(call["function"]["arguments"])
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of {name} are not a JSON object: {as_text(arguments)[:80]!r}.")
    return call | {"function": {"name": name, "arguments": arguments}}


def _entries(message: Any) -> Iterator[Entry]:
    """One turn of the file. Tool results among its content parts become turns of their own."""
    if not isinstance(message, dict):
        raise InputError("each turn of a chat needs a `role` and a `content`.")
    rest = {key.lower(): value for key, value in message.items() if value is not None}
    check_no_media(rest, is_turn=True)
    speaker, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if str(speaker).startswith(_HARMONY_TOOL):
        speaker, rest["name"] = "tool", speaker
    speaker = _SPEAKERS.get(str(speaker).strip().lower().replace("-", "_"), speaker)
    role = "assistant" if speaker == "call" else read_turn({"role": speaker, "content": ""})["role"]
    content = "" if content == [] and role != "tool" else content
    parts = read_parts(as_text(content) if speaker == "call" else content, role)

    for part in of_type(parts, "tool_result"):
        own = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
        yield from _entries({"role": "tool", "content": part.get("content") or "", **own})
    text = "\n".join(part["text"] for part in of_type(parts, "text"))
    if role != "assistant":
        if of_type(parts, "text") or not of_type(parts, "tool_result"):
            kept = {key: value for key, value in rest.items() if key not in FLAG_KEYS | _HARMONY_KEYS}
            kept |= {"name": str(kept["name"]).removeprefix(_HARMONY_TOOL)} if "name" in kept else {}
            yield Entry(read_turn(kept | {"role": role, "content": None if content is None else text}))
        return

    thoughts = [as_text(rest.get(key)) for key in THINKING_KEYS if not isinstance(rest.get(key), bool)]
    thoughts += [part["text"] for part in of_type(parts, "thinking")]
    calls = _listed(rest.get("tool_calls") or rest.get("function_call"))
    calls += [call for part in of_type(parts, "call") for call in _listed(part.get("value", part))]
    said = text or as_text(rest.get("refusal"))
    if "channel" in rest and rest.get("recipient", "all") not in ("all", "user", ""):
        name = as_text(rest["recipient"]).removeprefix(_HARMONY_TOOL)
        said, calls = "", calls or [{"name": name, "arguments": text}]
    elif str(rest.get("channel")).lower() == "analysis":
        said, thoughts = "", [*thoughts, text]
    turn = assistant_turn(said, joined(*dict.fromkeys(thoughts)), calls)
    if speaker == "call":
        prose, tagged = split_calls(turn["content"], expected=True)
        calls += tagged or _listed(prose)
        turn = assistant_turn(prose if tagged else "", turn.get("reasoning_content", ""), calls)
    flags = (reply_flag(marked, text) for marked in (rest, *parts))
    yield Entry(turn, next(filter(None, flags), None))


def _listed(value: Any) -> list[Any]:
    found = structure(value)
    return [] if is_blank(found) else [*found] if isinstance(found, list) else [found]
