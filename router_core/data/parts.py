"""Read a turn's content, which may be a list of typed parts."""

import re
from typing import Any

from router_core.data.cells import as_text
from router_core.data.flags import FLAG_KEYS
from router_core.data.media import NO_MEDIA, holds_media
from router_core.data.rows import NoSample
from router_core.errors import InputError

Part = dict[str, Any]

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_url)?")
_TYPES = dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text")
_TYPES |= dict.fromkeys(THINKING_KEYS, "thinking")
_TYPES |= {"tool_use": "call", "tool_call": "call", "tool_result": "tool_result"}


def read_parts(content: Any, role: str) -> list[Part]:
    """A turn's content as parts of the types text, thinking, call and tool_result."""
    if not isinstance(content, list | dict):
        return [{"type": "text", "text": as_text(content)}]
    items = content if isinstance(content, list) else [content]
    if role != "tool" and len(items) == 1 and isinstance(items[0], str):
        return read_parts(items[0], role)
    parts = [part for item in items if (part := _part(item, role))]
    if parts and len(parts) == len(items):
        return parts
    if role == "tool" or (role == "assistant" and not parts):  # JSON that was not stored as text
        return [{"type": "text", "text": as_text(content)}]
    raise InputError("each turn needs a `role` and a `content` that is text, or a list of text parts.")


def of_type(parts: list[Part], kind: str) -> list[Part]:
    return [part for part in parts if part["type"] == kind]


def check_no_media(values: dict[str, Any], is_turn: bool = False) -> None:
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
        check_no_media(part)
    if "type" not in part and role != "user" and not part.keys() <= {"text", *FLAG_KEYS} - {"label"}:
        return None
    stated = str(part.get("type", "text"))
    if (kind := _TYPES.get(stated)) in ("call", "tool_result"):
        return part | {"type": kind}
    text = next((part[key] for key in ("text", "value", "content", stated) if key in part), None)
    return part | {"type": kind, "text": text} if kind and isinstance(text, str) else None
