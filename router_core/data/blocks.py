"""Read the content of a turn as typed blocks: text, thinking, calls and their results. Others are refused."""

import re
from itertools import pairwise
from typing import Any

from router_core.data.cells import as_json, as_text, structure
from router_core.data.flags import FLAG_KEYS
from router_core.data.media import NO_MEDIA, holds_media
from router_core.data.rows import NoSample
from router_core.data.vendors import translated
from router_core.errors import InputError

Part = dict[str, Any]  # one typed item of a turn's content

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_MEDIA = re.compile(r"(input_|output_)?(image|audio|video)s?(_url)?")
_TYPES = dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text")
_TYPES |= dict.fromkeys(THINKING_KEYS, "thinking")
_TYPES |= {"tool_use": "call", "tool_call": "call", "tool_result": "tool_result"}
_TYPES |= {"redacted_thinking": "encrypted"}
_ROLE_TYPES = {"assistant": ("text", "thinking", "call", "encrypted"), "system": ("text",)}
_TEXT = {"text", "cache_control", *FLAG_KEYS} - {"label"}  # the keys of a block without a type
_USER_TEXT = {*_TEXT, "value", "content"}
_OF_A_RESULT = {"type", "tool_use_id", "is_error", "cache_control"}


def read_parts(content: Any, role: str) -> list[Part]:
    """A turn's content as parts of the types in `_TYPES`. Only a tool's result may be any JSON."""
    if isinstance(content, str) and role != "tool" and content.startswith("[{"):
        stored = structure(content)  # as a table keeps a column of both texts and blocks
        content = stored if isinstance(stored, list) and any(map(_is_typed_block, stored)) else content
    if not isinstance(content, list | dict):
        return [{"type": "text", "text": as_text(content)}]
    items, parts = content if isinstance(content, list) else [content], known_parts(content, role)
    if role == "tool" and not (parts and all(parts)) and not any(map(_is_typed_block, items)):
        return [{"type": "text", "text": as_text(content)}]
    for item, part in zip(items, parts, strict=True):
        if not part or part["type"] not in _ROLE_TYPES.get(role, ("text", "tool_result")):
            hint = " If the reply is JSON to learn, pass --no-unwrap or set `unwrap: false`."
            raise InputError(
                f"a block with {described(item)} is not known in the `content` of the role {role}. "
                "Make it text." + hint * (role == "assistant")
            )
    return [*filter(None, parts)]


def known_parts(content: Any, role: str) -> list[Part | None]:
    """None for each item that is no known block."""
    items = content if isinstance(content, list) else [content]
    if (
        role != "tool"
        and all(isinstance(item, str) for item in items)
        and (role != "assistant" or not items[1:])
    ):
        return [{"type": "text", "text": item} for item in items]
    return [_part(item, role) for item in items]


def _is_typed_block(item: Any) -> bool:
    return isinstance(item, dict) and "type" in item and _part(item, "assistant") is not None


def described(item: Any) -> str:
    if not isinstance(item, dict):
        return f"the value {as_json(item)[:40]}"
    return f"the type {item['type']!r:.40}" if item.get("type") else f"the keys {[*item]!r:.80}"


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
    if (
        kind in ("file", "input_file", "document")
        or values.keys() == {"document"}
        or _MEDIA.fullmatch(kind)
        or attached
    ):
        raise NoSample(f"a turn has a picture, audio, video or file, {NO_MEDIA}")


def _part(item: Any, role: str) -> Part | None:
    if not isinstance(item, dict):
        return None
    part = {key: value for key, value in item.items() if value is not None}
    if part.keys() - {"type", "text"}:
        part = translated("block", part) or part
    if role in ("user", "system") or _MEDIA.fullmatch(str(part.get("type"))):
        check_no_media(part)
    if "type" not in part and not part.keys() <= (_USER_TEXT if role == "user" else _TEXT):
        return None
    stated = str(part.get("type", "text"))
    if (kind := _TYPES.get(stated)) in ("call", "tool_result", "encrypted"):
        if kind == "tool_result" and "content" not in part and part.keys() - _OF_A_RESULT:
            return None
        return part | {"type": kind}
    text = next((part[key] for key in ("text", "value", "content", stated) if key in part), None)
    return part | {"type": kind, "text": text} if kind and isinstance(text, str) else None


def joined_parts(parts: list[Part], role: str) -> str:
    """Each block gets its own line, except where a reply's sentence runs on, as it does around a citation."""
    blocks = [part for part in of_type(parts, "text") if part["text"]]
    text = blocks[0]["text"] if blocks else ""
    for before, block in pairwise(blocks):
        spaced = before["text"][-1].isspace() or block["text"][0].isspace()
        runs_on = role == "assistant" and (spaced or "citations" in before | block)
        text += ("" if runs_on else "\n") + block["text"]
    return text
