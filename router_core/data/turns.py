"""Read the turns of a chat in a data file, with their content parts, thinking and training flags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from router_core.data.cells import as_text, is_blank, nested, structure
from router_core.data.chats import Turn, read_call, read_turn
from router_core.data.flags import FLAG_KEYS, reply_flag
from router_core.data.media import NO_MEDIA, holds_media
from router_core.data.reasoning import split_reasoning
from router_core.data.rows import NoSample
from router_core.data.tool_tags import split_calls
from router_core.errors import InputError

Part = dict[str, Any]  # one typed item of a turn's content

_SPEAKERS = {
    "function_call": "call",
    "tool_call": "call",
    "tool_response": "tool",
    "function_response": "tool",
}
_HARMONY_TOOL = "functions."
_HARMONY_KEYS = {"channel", "recipient", "content_type"}
_BODIES = ("content", "value", "tool_calls", "function_call")

_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_url)?")
_TYPES = dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text")
_TYPES |= dict.fromkeys(_THINKING_KEYS, "thinking")
_TYPES |= {"tool_use": "call", "tool_call": "call", "tool_result": "tool_result"}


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
    speaker, content, keys = _speaker_and_content(message)
    role = "assistant" if speaker == "call" else read_turn({"role": speaker, "content": ""})["role"]
    content = "" if content == [] and role != "tool" else content
    parts = _read_parts(as_text(content) if speaker == "call" else content, role)
    text = "\n".join(part["text"] for part in _of_type(parts, "text"))

    for part in _of_type(parts, "tool_result"):
        own = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
        yield from _entries({"role": "tool", "content": part.get("content") or "", **own})
    if role == "assistant":
        turn = _reply(text, parts, keys, text_is_call=speaker == "call")
        flags = (reply_flag(marked, text) for marked in (keys, *parts))
        yield Entry(turn, next(filter(None, flags), None))
    elif _of_type(parts, "text") or not _of_type(parts, "tool_result"):
        yield Entry(_prompt_turn(role, None if content is None else text, keys))


def _speaker_and_content(message: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A turn's speaker, its content, and its other keys in lower case."""
    if not isinstance(message, dict):
        raise InputError("each turn of a chat needs a `role` and a `content`.")
    keys = {key.lower(): value for key, value in message.items() if value is not None}
    _check_no_media(keys, is_turn=True)
    speaker, content = keys.pop("role", keys.pop("from", None)), keys.pop("content", keys.pop("value", None))
    if str(speaker).startswith(_HARMONY_TOOL):
        speaker, keys["name"] = "tool", speaker
    return _SPEAKERS.get(str(speaker).strip().lower().replace("-", "_"), speaker), content, keys


def _prompt_turn(role: str, text: str | None, keys: dict[str, Any]) -> Turn:
    """A turn of the system, a user or a tool."""
    kept = {key: value for key, value in keys.items() if key not in FLAG_KEYS | _HARMONY_KEYS}
    if "name" in kept:
        kept["name"] = str(kept["name"]).removeprefix(_HARMONY_TOOL)
    return read_turn(kept | {"role": role, "content": text})


def _reply(text: str, parts: list[Part], keys: dict[str, Any], text_is_call: bool) -> Turn:
    """An assistant's turn. Its thinking and its calls may be in its keys, its parts or its text."""
    thoughts = [as_text(keys.get(key)) for key in _THINKING_KEYS if not isinstance(keys.get(key), bool)]
    thoughts += [part["text"] for part in _of_type(parts, "thinking")]
    calls = _listed(keys.get("tool_calls") or keys.get("function_call"))
    calls += [call for part in _of_type(parts, "call") for call in _listed(part.get("value", part))]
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


def _read_parts(content: Any, role: str) -> list[Part]:
    """A turn's content as parts of the types text, thinking, call and tool_result."""
    if not isinstance(content, list | dict):
        return [{"type": "text", "text": as_text(content)}]
    items = content if isinstance(content, list) else [content]
    if role != "tool" and len(items) == 1 and isinstance(items[0], str):
        return _read_parts(items[0], role)
    parts = [part for item in items if (part := _part(item, role))]
    if parts and len(parts) == len(items):
        return parts
    if role == "tool" or (role == "assistant" and not parts):  # JSON that was not stored as text
        return [{"type": "text", "text": as_text(content)}]
    raise InputError("each turn needs a `role` and a `content` that is text, or a list of text parts.")


def _of_type(parts: list[Part], kind: str) -> list[Part]:
    return [part for part in parts if part["type"] == kind]


def _check_no_media(values: dict[str, Any], is_turn: bool = False) -> None:
    """Raise `NoSample` if a turn or a part carries something other than text."""
    kind = str(values.get("type"))
    # Beside a turn's text, a string may be only a name or a link to the source.
    attached = any(
        holds_media(key, value)
        or (value and _MEDIA.fullmatch(key) and not (isinstance(value, str) and is_turn))
        for key, value in values.items()
    )
    if kind in ("file", "input_file", "document") or _MEDIA.fullmatch(kind) or attached:
        raise NoSample(f"a turn has a picture, audio, video or file, {NO_MEDIA}")


def _part(item: Any, role: str) -> Part | None:
    if not isinstance(item, dict):
        return None
    part = {key: value for key, value in item.items() if value is not None}
    if role in ("user", "system") or _MEDIA.fullmatch(str(part.get("type"))):
        _check_no_media(part)
    if "type" not in part and role != "user" and not part.keys() <= {"text", *FLAG_KEYS} - {"label"}:
        return None
    stated = str(part.get("type", "text"))
    if (kind := _TYPES.get(stated)) in ("call", "tool_result"):
        return part | {"type": kind}
    text = next((part[key] for key in ("text", "value", "content", stated) if key in part), None)
    return part | {"type": kind, "text": text} if kind and isinstance(text, str) else None
