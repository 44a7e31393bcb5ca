"""The tools of one request: which may be called, and the grammars that force a call."""

import re
from dataclasses import dataclass
from typing import Any

from router_core.backbone.prompts import Prompter
from router_core.data.calls import Call
from router_core.errors import InputError
from router_core.inference.grammar import Grammar, Grammars
from router_core.serving.api_errors import blaming, invalid
from router_core.serving.question import Json, ToolChoice, function_of
from router_core.serving.reply_parser import call_openings

_PROBE = re.compile(r'\{\s*"name":\s*"probe",\s*"(arguments|parameters)"')


@dataclass(frozen=True)
class CallFormat:
    """How a forced call is written. The JSON object itself follows a grammar."""

    opening: tuple[int, ...] = ()
    """The tokens before the object, such as those of <tool_call>."""
    arguments_key: str = "arguments"

    @classmethod
    def of(cls, prompter: Prompter) -> "CallFormat":
        """The chat template's format. Plain JSON if it has no such object, or training did not use it."""
        if prompter.config.chat_format == "plain":
            return cls()
        call = {"type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
        chat: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            written = prompter.chats.last_turn(chat, [])
        except InputError:
            return cls()
        if not (found := _PROBE.search(written)):
            return cls()
        return cls(tuple(prompter.vocabulary.encode(written[: found.start()])[0]), found[1])


class Toolbox:
    def __init__(self, tools: list[Json], choice: ToolChoice, grammars: Grammars, format: CallFormat) -> None:
        self.tools, self.choice, self.format, self._grammars = tools, choice, format, grammars
        functions = {function["name"]: function for function in (function_of(t, "tools") for t in tools)}
        if unknown := {*(choice.names or ())} - functions.keys():
            raise invalid("tool_choice", f"There is no function {min(unknown)!r} among the tools.")
        allowed = [] if choice.mode == "none" else functions if choice.names is None else choice.names
        self._functions = {name: functions[name] for name in allowed}
        self.names = tuple(self._functions)
        self.must_call = choice.mode in ("required", "named")
        if self.must_call and not self.names:
            raise invalid("tool_choice", "It asks for a call, but there are no tools.")
        self.openings = call_openings(self.names) if self.names else None
        self._compiled: dict[tuple[str, ...], Grammar] = {}
        with blaming("tools"):  # now, so that a bad schema is refused before any reply starts
            for name in filter(self._is_strict, self.names):
                self.grammar((name,))
            if self.must_call:
                self.grammar(self.names)

    def grammar(self, names: tuple[str, ...]) -> Grammar:
        """For one call to one of these tools. A tool that is not `strict` may have any keywords."""
        if names not in self._compiled:
            key, definitions, calls = self.format.arguments_key, {}, []
            for number, name in enumerate(names):
                place = f"#/$defs/tool{number}"
                definitions[f"tool{number}"] = _moved(self._parameters(name), place)
                properties = {"name": {"const": name}, key: {"$ref": place}}
                calls.append(_closed({"properties": properties, "required": ["name", key]}))
            schema = {"$defs": definitions, "anyOf": calls}
            self._compiled[names] = self._grammars.compile(schema, not all(map(self._is_strict, names)))
        return self._compiled[names]

    def accepts(self, call: Call) -> bool:
        """Whether a call that was written freely can be sent as it is."""
        if not isinstance(call.arguments, dict):
            return False
        if not self.must_call and not self._is_strict(call.name):
            return True
        declared = self._parameters(call.name)["properties"]
        in_order = {key: call.arguments[key] for key in [*declared, *call.arguments] if key in call.arguments}
        return self.grammar((call.name,)).accepts({"name": call.name, self.format.arguments_key: in_order})

    def _is_strict(self, name: str) -> bool:
        return self._functions[name].get("strict") is True

    def _parameters(self, name: str) -> Json:
        """If the schema lists its arguments, no others are added, unless it allows them."""
        schema = self._functions[name].get("parameters") or {"properties": {}}
        if "properties" not in schema or schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            return {"type": "object", "properties": {}} | schema
        return _closed(schema)


def _closed(schema: Json) -> Json:
    return {"type": "object", "properties": {}, "additionalProperties": False} | schema


def _moved(schema: Any, place: str) -> Any:
    """With its references corrected for a new place inside another schema."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    for key in ("$id", "$schema"):
        if isinstance(moved.get(key), str):
            del moved[key]
    if isinstance(target := moved.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved
