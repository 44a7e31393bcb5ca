"""Read the turns of a chat in a data file, with their thinking, calls and training flags."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from router_core.data.blocks import (
    THINKING_KEYS,
    Part,
    check_no_media,
    described,
    joined_parts,
    known_parts,
    of_type,
    read_parts,
)
from router_core.data.cells import as_json, as_text, is_blank, nested, structure
from router_core.data.chats import Turn, read_call, read_turn
from router_core.data.flags import FLAG_KEYS, reply_flag
from router_core.data.reasoning import split_reasoning
from router_core.data.tool_tags import split_calls
from router_core.data.vendors import translated
from router_core.errors import InputError, error_context

_SPEAKERS = {
    "function_call": "call",
    "tool_call": "call",
    "tool_response": "tool",
    "function_response": "tool",
}
_HARMONY_TOOL = "functions."
_HARMONY_KEYS = {"channel", "recipient", "content_type"}
_BODIES = ("content", "value", "tool_calls", "function_call")

# A turn's keys that are read, or that only describe it.
_KNOWN_KEYS = {*_BODIES, *THINKING_KEYS, *FLAG_KEYS, *_HARMONY_KEYS, "refusal", "name", "tool_call_id"}
_KNOWN_KEYS |= {"id", "type", "status", "model", "timestamp", "createdat", "created_at", "run_id", "usage"}
_KNOWN_KEYS |= {"annotations", "cache_control"}
_NOT_PASSED_ON = {*FLAG_KEYS, *_HARMONY_KEYS, "type", "status", "createdat", "run_id"}


@dataclass(frozen=True)
class Entry:
    """A turn in the shape that chat templates expect, and whether to learn it."""

    turn: Turn
    flag: str | None = None
    """If the file marks the turn as not to be learned, the reason to report."""
    in_prompt: bool = False
    """Whether the turn only leads up to the reply that the row is about."""
    unread: tuple[str, ...] = field(default=(), compare=False)
    """The names of the keys and blocks that the file's turn has, and that are not used."""

    @property
    def role(self) -> str:
        return self.turn["role"]


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if {"from", "value"} <= value.keys() or ("role" in value and any(key in value for key in _BODIES)):
        return True
    return translated("turn", value) is not None and (
        "parts" not in value or value.keys() <= {"role", "parts"}
    )


def is_chat(value: Any) -> bool:
    """Whether a parsed value is a turn, or a list with turns. Its other items are refused when it is read."""
    return is_turn(value) or (isinstance(value, list) and any(map(is_turn, value)))


def wraps_text(value: Any) -> bool:
    """Whether a parsed value has a turn or a block of text somewhere inside, as an API's objects do."""
    if isinstance(value, list):
        return any(map(wraps_text, value))
    if not isinstance(value, dict):
        return False
    is_block = value.get("type") in ("text", "input_text", "output_text") and isinstance(
        value.get("text"), str
    )
    is_reply = "finish_reason" in value or {"delta", "index"} <= value.keys()
    return is_block or is_reply or is_turn(value) or any(map(wraps_text, value.values()))


def plain_text(name: str, value: Any) -> str:
    """Of a system prompt or of thinking, which may be in blocks. Any other list or object is refused."""
    found = structure(value)
    if isinstance(value, str) and not (isinstance(found, list) and found and isinstance(found[0], dict)):
        return value
    with error_context(f"`{name}`"):
        return joined_parts(read_parts(found, "system"), "system") if found != [] else ""


def with_json_replies(value: Any) -> Any:
    """A chat in which the replies that are a list or an object, but no blocks, are JSON text."""

    def as_given(turn: Any) -> Any:
        key = "content" if is_turn(turn) and "content" in turn else "value"
        if not is_turn(turn) or not isinstance(content := turn.get(key), list | dict) or not content:
            return turn
        if _role(_speaker_and_content(turn)[0]) != "assistant" or all(known_parts(content, "assistant")):
            return turn
        return turn | {key: as_json(content)}

    found = structure(value)
    return [*map(as_given, found if isinstance(found, list) else [found])] if is_chat(found) else value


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
        last = done[-1].turn if done and entry.role == done[-1].role == "assistant" else {}
        thinks = "reasoning_content" in last or (last and "redacted_thinking" in done[-1].unread)
        if thinks and "tool_calls" not in last and not last["content"].strip():
            thinking = joined(last.get("reasoning_content", ""), entry.turn.get("reasoning_content", ""))
            turn, before = entry.turn | ({"reasoning_content": thinking} if thinking else {}), done.pop()
            entry = replace(
                entry, turn=turn, flag=before.flag or entry.flag, unread=before.unread + entry.unread
            )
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
    speaker, content, keys = _speaker_and_content(message)
    role = _role(speaker)
    content = "" if content == [] and role != "tool" else content
    parts = read_parts(as_text(content) if speaker == "call" else content, role)
    text = joined_parts(parts, role)
    unread = [key for key, value in keys.items() if key not in _KNOWN_KEYS and value not in ("", [], {})]
    unread += ["redacted_thinking"] * bool(of_type(parts, "encrypted"))

    for part in of_type(parts, "tool_result"):
        own, result = (
            {"tool_call_id": part.get("tool_use_id") or keys.get("tool_call_id")},
            part.get("content"),
        )
        if isinstance(result, list) and all(isinstance(item, dict) and "type" in item for item in result):
            result = joined_parts(read_parts(result, "system"), "tool")
        yield from _entries({"role": "tool", "content": result or "", **own})
    if role == "assistant":
        turn = _reply(text, parts, keys, text_is_call=speaker == "call")
        flags = (reply_flag(marked, text) for marked in (keys, *parts) if not FLAG_KEYS.isdisjoint(marked))
        yield Entry(turn, next(filter(None, flags), None), unread=tuple(unread))
    elif text or not of_type(parts, "tool_result"):
        yield Entry(_prompt_turn(role, None if content is None else text, keys), unread=tuple(unread))


def _role(speaker: Any) -> str:
    return "assistant" if speaker == "call" else read_turn({"role": speaker, "content": ""})["role"]


def _speaker_and_content(message: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A turn's speaker, its content, and its other keys in lower case."""
    if not isinstance(message, dict):
        raise InputError("each turn of a chat needs a `role` and a `content`.")
    if message.get("content") is None or "role" not in message:
        message = translated("turn", message) or message
    keys = {key.lower(): value for key, value in message.items() if value is not None}
    if keys.keys().isdisjoint(("role", "from")):
        raise InputError(f"a turn needs a `role` and a `content`, but one has {described(message)}.")
    check_no_media(keys, is_turn=True)
    speaker, content = keys.pop("role", keys.pop("from", None)), keys.pop("content", keys.pop("value", None))
    if str(speaker).startswith(_HARMONY_TOOL):
        speaker, keys["name"] = "tool", speaker
    return _SPEAKERS.get(str(speaker).strip().lower().replace("-", "_"), speaker), content, keys


def _prompt_turn(role: str, text: str | None, keys: dict[str, Any]) -> Turn:
    """A turn of the system, a user or a tool."""
    kept = {key: value for key, value in keys.items() if key not in _NOT_PASSED_ON}
    if "name" in kept:
        kept["name"] = str(kept["name"]).removeprefix(_HARMONY_TOOL)
    return read_turn(kept | {"role": role, "content": text})


def _reply(text: str, parts: list[Part], keys: dict[str, Any], text_is_call: bool) -> Turn:
    """An assistant's turn. Its thinking and its calls may be in its keys, its parts or its text."""
    thoughts = [plain_text(k, keys[k]) for k in THINKING_KEYS if k in keys and not isinstance(keys[k], bool)]
    thoughts += [part["text"] for part in of_type(parts, "thinking")]
    calls = _listed(keys.get("tool_calls") or keys.get("function_call"))
    calls += [call for part in of_type(parts, "call") for call in _listed(part.get("value", part))]
    said = text or as_text(keys.get("refusal"))
    if "channel" in keys and keys.get("recipient", "all") not in ("all", "user", ""):
        name = as_text(keys["recipient"]).removeprefix(_HARMONY_TOOL)
        said, calls = "", calls or [{"name": name, "arguments": text}]
    elif str(keys.get("channel")).lower() == "analysis":
        said, thoughts = "", [*thoughts, text]
    turn = assistant_turn(said, joined(*dict.fromkeys(thoughts)), calls)
    return _with_text_as_calls(turn, calls) if text_is_call else turn


def _with_text_as_calls(turn: Turn, calls: list[Any]) -> Turn:
    """A speaker such as ShareGPT's `function_call` writes its calls between tags, or as bare JSON."""
    prose, tagged = split_calls(turn["content"], expected=True)
    calls = calls + (tagged or _listed(prose))
    return assistant_turn(prose if tagged else "", turn.get("reasoning_content", ""), calls)


def _listed(value: Any) -> list[Any]:
    found = structure(value)
    return [] if is_blank(found) else [*found] if isinstance(found, list) else [found]
