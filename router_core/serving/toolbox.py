"""The tools of one request: which may be called, how to find a call in a reply, and how to force one."""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import regex

from router_core.backbone.prompts import Prompter
from router_core.data.calls import Call, call_places
from router_core.errors import InputError
from router_core.inference.grammar import Grammar, Grammars
from router_core.inference.schema_trial import Trials
from router_core.inference.schemas import in_declared_order, moved, without_value_rules
from router_core.serving.api_errors import blaming, invalid
from router_core.serving.question import Json, ToolChoice, function_of

_KEYS = "name|type|id|function|function_call|tool_calls|arguments|parameters"
_TAGS = r"<tool_call>|<functioncall>|\[TOOL_CALLS\]|<\uff5ctool[^>]*>"
_FENCE = r"```(?:json)?\s*"
_FENCE_END = regex.compile(r"\s*```")
_CLOSINGS = regex.compile(r"(?:\s*(?:</(?:tool_call|functioncall|function)>|<\uff5ctool[^>]*>|[\],;]))*")
_CLOSED = {"type": "object", "additionalProperties": False}
_PROBE = re.compile(r'\{\s*"name":\s*"probe",\s*"(arguments|parameters)"')


class CallFinder:
    """Finds calls to the tools with these `names`."""

    def __init__(self, tools: list[Json], names: Sequence[str]) -> None:
        self._tools, self._names = tools, names
        name = "|".join(map(regex.escape, names))
        # Mistral's and DeepSeek's formats have the name before the arguments, between special tokens.
        named = rf"(?:function)?(?:{name})(?:[A-Za-z0-9]{{9}})?"
        expression = rf'(?:\[\s*)?(?P<object>\{{)\s*"(?:{_KEYS})"|\[\s*(?:{name})\('
        by_name = rf"{named}(?:\{{|\[ARGS\]|\[CALL_ID\])|function(?:{name})\s*```"
        self._openings = regex.compile(rf"\s*+(?:{_TAGS}|<function=|(?:{_FENCE})?(?:{expression})|{by_name})")
        parts = rf"{_TAGS}|{_FENCE}|\[ARGS\]|\[CALL_ID\]\w*|\[|\s|{named}(?=[\[<]|\Z)|function(?=<)"
        parts += rf"|(?:function|(?<=>))(?:{name})(?=\s*```)"
        self._wrapping = regex.compile(rf"(?r)(?:{parts})*")  # read backwards from a call

    def prose_end(self, text: str, start: int, last: bool) -> int:
        """Where a call begins, or may yet begin, at or after `start`."""
        while found := self._openings.search(text, start, partial=not last):
            if found.partial or not found["object"] or not (start := self._record_end(text, found)):
                return found.start()
        return len(text)

    def split(self, text: str) -> tuple[list[Call], str]:
        """The calls in a text, and all else that it says."""
        calls: list[Call] = []
        prose, position = [], 0
        for start, end, found in call_places(text, self._tools, strict=True):
            if own := [call for call in found if call.name in self._names]:
                wrapping = self._wrapping.match(text, position, start)
                prose.append(text[position : wrapping.start()])
                calls, position = calls + own, _CLOSINGS.match(text, end).end()
                if "```" in wrapping[0] and (fence := _FENCE_END.match(text, position)):
                    position = _CLOSINGS.match(text, fence.end()).end()
        return calls, "".join([*prose, text[position:]]).rstrip()

    def _record_end(self, text: str, opening: "regex.Match[str]") -> int:
        """Where the object ends, if it is complete and holds no call. Otherwise 0."""
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, opening.start("object"))[1]
            if not self.split(text[opening.start() : end])[0]:
                return end
        return 0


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
    def __init__(
        self, tools: list[Json], choice: ToolChoice, grammars: Grammars, trials: Trials, format: CallFormat
    ) -> None:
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
        self.finder = CallFinder(tools, self.names) if self.names and choice.mode != "named" else None
        """None if the model is not free to write a call."""
        self._compiled: dict[tuple[str, ...], Grammar] = {}
        self._trials, self._compiling = trials, threading.Lock()
        for name in filter(self._is_strict, self.names):  # now, so that a bad one is refused before any reply
            self.grammar((name,))
        if self.must_call:
            self.grammar(self.names)

    def grammar(self, names: tuple[str, ...]) -> Grammar:
        """For one call to one of these tools."""
        with self._compiling, blaming("tools"):
            if names not in self._compiled:
                lenient = not all(map(self._is_strict, names))
                self._compiled[names] = self._grammars.compile(self._schema(names), self._trials, lenient)
            return self._compiled[names]

    def _schema(self, names: tuple[str, ...]) -> Json:
        key, definitions, calls = self.format.arguments_key, {}, []
        for number, name in enumerate(names):
            place = f"#/$defs/tool{number}"
            definitions[f"tool{number}"] = moved(self._enforceable(name), place)
            properties = {"name": {"const": name}, key: {"$ref": place}}
            calls.append(_CLOSED | {"properties": properties, "required": ["name", key]})
        return {"$defs": definitions, "anyOf": calls}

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
                self._grammars.compile(attempt, self._trials, lenient=True)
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
