"""The tools of one request: which may be called, and the grammars that force a call."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from router_core.backbone.prompts import Prompter
from router_core.data.calls import Call
from router_core.errors import InputError
from router_core.inference.grammar import Grammar, Grammars
from router_core.inference.schemas import in_declared_order, moved, without_value_rules
from router_core.serving.api_errors import blaming, invalid
from router_core.serving.call_finder import CallFinder
from router_core.serving.question import Json, ToolChoice, function_of

_CLOSED = {"type": "object", "additionalProperties": False}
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
        self.finder = CallFinder(tools, self.names) if self.names else None
        self._compiled: dict[tuple[str, ...], Grammar] = {}
        with blaming("tools"):  # now, so that a bad schema is refused before any reply starts
            for name in filter(self._is_strict, self.names):
                self.grammar((name,))
            if self.must_call:
                self.grammar(self.names)

    def grammar(self, names: tuple[str, ...]) -> Grammar:
        """For one call to one of these tools."""
        if names not in self._compiled:
            key, definitions, calls = self.format.arguments_key, {}, []
            for number, name in enumerate(names):
                place = f"#/$defs/tool{number}"
                definitions[f"tool{number}"] = moved(self._enforceable(name), place)
                properties = {"name": {"const": name}, key: {"$ref": place}}
                calls.append(_CLOSED | {"properties": properties, "required": ["name", key]})
            schema = {"$defs": definitions, "anyOf": calls}
            self._compiled[names] = self._grammars.compile(schema, not all(map(self._is_strict, names)))
        return self._compiled[names]

    def accepts(self, call: Call) -> bool:
        """Whether a call that was written freely can be sent as it is."""
        if not is_sendable(call):
            return False
        if not self.must_call and not self._is_strict(call.name):
            return True
        arguments = in_declared_order(call.arguments, self._parameters(call.name))
        return self.grammar((call.name,)).accepts({"name": call.name, self.format.arguments_key: arguments})

    def _is_strict(self, name: str) -> bool:
        return self._functions[name].get("strict") is True

    def _enforceable(self, name: str) -> Json:
        """Of a tool that is not `strict`, as much of its schema is enforced as can be."""
        schema = self._parameters(name)
        if self._is_strict(name):
            return schema
        for attempt in (schema, without_value_rules(schema)):
            with suppress(InputError):
                self._grammars.compile(attempt, lenient=True)
                return attempt
        return {"type": "object"}

    def _parameters(self, name: str) -> Json:
        """If the schema lists all its arguments, no others are added, unless it allows them."""
        schema = self._functions[name].get("parameters") or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required")
        complete = isinstance(listed, dict) and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        if complete and isinstance(required, list):
            complete = all(str(key) in schema["properties"] for key in required)
        return (_CLOSED if complete else {"type": "object"}) | schema


def is_sendable(call: Call) -> bool:
    """Python reads NaN and 1e999, but a client's JSON parser may not."""
    try:
        json.dumps(call.arguments, allow_nan=False)
    except ValueError:
        return False
    return isinstance(call.arguments, dict)
