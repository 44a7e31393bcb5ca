"""Read function calls, as data files and chat templates write them.

The reader passes over the text once, because a model's reply can be long and malformed.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The JSON Schema type of each parameter, by function.
_Types = Mapping[str, Mapping[str, Any]]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "type", *_ARGUMENT_KEYS}
_NAME = r"[\w.-]{1,200}+"
_OPENING = re.compile(rf'\{{(?=\s*+["}}])|<function=(?P<tagged>{_NAME})>|\[(?=\s*+(?P<listed>{_NAME})\()')
_OPENING_NAME = re.compile(r'\{\s*"name"\s*:\s*"((?:[^"\\]|\\.)*+)"')

# What stands before the arguments in Mistral's and DeepSeek's formats, with and without special tokens.
_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
_FENCE = r"\s*+```(?:json)?\s*+"
_MARKED_NAME = re.compile(
    rf"(?<![\w.-])({_NAME})(?:\[CALL_ID\]\w*+)?(?:\[ARGS\]|{_SEPARATOR})\s*\Z|{_SEPARATOR}({_NAME}){_FENCE}\Z"
)
_BARE_NAME = re.compile(rf"function({_NAME}){_FENCE}\Z|(?<![\w.-])({_NAME})\Z")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}\Z")

_STRING = r"""(?<!\w)(?:"(?:[^"\\]|\\.?)*+"?|'(?:[^'\\]|\\.?)*+'?)"""
_TOKEN = re.compile(rf"{_STRING}|[\[\](){{}}]|,(?=\s*+(?:{_NAME}\s*+=|\)))|</?tool_call>", re.DOTALL)
_PYTHON_CALL = re.compile(rf"[\s,]*+({_NAME})\((?=\s*+(?:{_NAME}\s*+=|\)|\Z))")
_KEYWORD = re.compile(rf"[\s,]*+(?:({_NAME})\s*+=|\))")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any
    """A dict, unless the text has another JSON value in its place. None if they are cut off or malformed."""


def function_names(value: Any) -> list[str]:
    """The function names in a parsed call or list of calls. Empty for any other value."""
    names = []
    for call in _calls(value):
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        names.append(call["name"])
    return names


def is_call(value: Any) -> bool:
    """Whether a parsed answer is a function call, and not just a record like {"name": "Ada", "age": 36}."""
    return bool(function_names(value)) and all(call.keys() <= _CALL_KEYS for call in _calls(value))


def called_functions(answer: str) -> list[str]:
    """The function names of all calls in a text that may also contain prose."""
    return [call.name for call in read_calls(answer)]


def read_calls(text: str, tools: Sequence[Mapping[str, Any]] = ()) -> list[Call]:
    """All calls in a reply, in order. Take its thinking off first.

    The `tools` settle what the text leaves open: whether an unquoted 2 is a string, where a name ends
    once the special tokens are gone, and whether an object with a `name` is only a record.
    """
    return [call for _, _, calls in call_places(text, tools) for call in calls]


def call_places(
    text: str, tools: Sequence[Mapping[str, Any]], strict: bool = False
) -> Iterator[tuple[int, int, list[Call]]]:
    """Where each expression that may hold calls starts and ends, without the tags around it, and its calls.

    With `strict`, an object that is named like a tool is no call if it has keys that the tool does not take.
    """
    types, end = _parameter_types(tools), 0
    while opening := _OPENING.search(text, end):
        if opening["tagged"]:
            found, end = _tagged_call(text, opening.end(), opening["tagged"], types)
        elif opening["listed"]:
            found, end = _python_calls(text, opening.end(), types)
        else:
            before, end = text[end : opening.start()], _value_end(text, opening.start())
            found = _json_calls(before, text[opening.start() : end], types, strict)
        yield opening.start(), end, found


def _calls(value: Any) -> list[Any]:
    # OpenAI's tool calls wrap each one in {"function": ...}.
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]


def _parameter_types(tools: Sequence[Mapping[str, Any]]) -> _Types:
    types: dict[str, dict[str, Any]] = {}
    for tool in _calls(list(tools)):
        if function_names(tool):
            own, schema = types.setdefault(tool["name"], {}), tool.get("parameters")
            properties = schema.get("properties", schema) if isinstance(schema, dict) else None
            if isinstance(properties, dict):
                own |= {key: spec.get("type") for key, spec in properties.items() if isinstance(spec, dict)}
    return types


def _value_end(text: str, start: int, in_call: bool = False) -> int:
    """Where the object at `start` closes. With `in_call`, where the value of a keyword argument ends."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        mark = token[0][0]
        depth += (mark in "[({") - (mark in "])}")
        if mark == "<" or depth < 0 or (in_call and depth == 0 and mark == ","):
            return token.start()
        if depth == 0 and not in_call:
            return token.end()
    return len(text)


def _json(text: str) -> Any:
    """The text itself if it is not JSON."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text


def _json_calls(before: str, source: str, types: _Types, strict: bool) -> list[Call]:
    """`source` is a JSON object: a call, a message with calls, or the arguments for a name `before` it."""
    value = _json(source)
    if name := _name_before(before, types, is_call(value)):
        return [Call(name, value if isinstance(value, dict) else None)]
    if not isinstance(value, dict):
        return [Call(named[1], None)] if (named := _OPENING_NAME.match(source)) else []
    value = value.get("tool_calls") or value.get("function_call") or value
    return [
        Call(call["name"], _arguments(call))
        for call in (_calls(value) if function_names(value) else ())
        if is_call(call)
        or "arguments" in call
        or not types
        or (call["name"] in types and not (strict and call.keys() - _CALL_KEYS - types[call["name"]].keys()))
    ]


def _arguments(call: dict[str, Any]) -> Any:
    beside_name = {key: value for key, value in call.items() if key not in _CALL_KEYS}
    arguments = next((call[key] for key in _ARGUMENT_KEYS if key in call), beside_name)
    if isinstance(arguments, str):
        arguments = _json(arguments.strip() or "{}")
    return {} if arguments in (None, []) else arguments


def _name_before(before: str, types: _Types, before_a_call: bool) -> str | None:
    before = before[-500:]
    if marked := _MARKED_NAME.search(before):
        return marked[1] or marked[2]
    if not (bare := _BARE_NAME.search(before)):
        return None
    # Without special tokens, the name is joined to the sentence before it and to Mistral's call id.
    word = bare[1] or bare[2]
    for start in (0, *(end.end() for end in re.finditer(r"\.|[^\x00-\x7f]", word))):
        for name in (word[start:], _MISTRAL_ID.sub("", word[start:])):
            if name in types:
                return name
    stands_alone = not before[: bare.start()].replace("[TOOL_CALLS]", "").strip("` \r\n")
    return word if stands_alone and word != "json" and not before_a_call else None


def _tagged_call(text: str, start: int, name: str, types: _Types) -> tuple[list[Call], int]:
    """Qwen3-Coder's <function=f><parameter=a>1</parameter></function>, or Llama's with JSON inside."""
    if (end := text.find("</function>", start)) < 0:
        return [Call(name, None)], len(text)
    body, *parts = re.split(rf"<parameter=({_NAME})>", text[start:end])
    if not parts:
        return [Call(name, _arguments({"arguments": body}))], end
    arguments = {}
    for key, part in zip(parts[::2], parts[1::2], strict=True):
        value = part.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
        arguments[key] = value if _is_text(types.get(name, {}).get(key)) else _literal(value)
    return [Call(name, arguments)], end


def _python_calls(text: str, end: int, types: _Types) -> tuple[list[Call], int]:
    """[f(a=1), g(b="x")]. Some templates quote no value, and others quote every one."""
    calls = []
    while call := _PYTHON_CALL.match(text, end):
        name, end, arguments = call[1], call.end(), {}
        while (keyword := _KEYWORD.match(text, end)) and keyword[1]:
            end = _value_end(text, keyword.end(), in_call=True)
            written, kind = text[keyword.end() : end].strip(), types.get(name, {}).get(keyword[1])
            value = _literal(written)
            if _is_text(kind) and not isinstance(value, str | None):
                value = written
            elif kind in ("integer", "number", "boolean", "array", "object") and isinstance(value, str):
                value = _literal(value)
            arguments[keyword[1]] = value
        calls.append(Call(name, arguments if keyword else None))
        end = keyword.end() if keyword else end
    return calls, end


def _is_text(kind: Any) -> bool:
    return kind in ("string", "str") or (isinstance(kind, list) and "string" in kind)


def _literal(text: str) -> Any:
    """A value in JSON's or Python's spelling, or else the text itself."""
    if (value := _json(text)) is not text:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return text
