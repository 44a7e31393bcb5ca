"""Recognise function calls that are written as JSON. An endpoint is the name of the called function."""

import json
import re
from typing import Any

_CALL_KEYS = {"name", "arguments", "parameters", "args", "input", "id", "type"}
_OPENING_NAME = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")')


def endpoints(value: Any) -> list[str]:
    """The function names in a parsed call or list of calls. Empty for any other value."""
    names = []
    for call in _calls(value):
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        names.append(call["name"])
    return names


def is_call(value: Any) -> bool:
    """Whether a parsed answer is a function call, and not just a record like {"name": "Ada", "age": 36}."""
    return bool(endpoints(value)) and all(call.keys() <= _CALL_KEYS for call in _calls(value))


def _calls(value: Any) -> list[Any]:
    # OpenAI's tool calls wrap each one in {"function": ...}.
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]


def called_endpoints(answer: str) -> list[str]:
    """The function names of the first call, or consecutive calls, in a text that may also contain prose."""
    names: list[str] = []
    end = 0
    for opening in re.finditer(r"\{", answer):
        if opening.start() < end:
            continue
        if names and answer[end : opening.start()].strip(", \r\n\t"):
            break
        try:
            value, end = json.JSONDecoder().raw_decode(answer, opening.start())
        except (ValueError, RecursionError):
            # Only the function name is scored, so truncated or malformed arguments do not matter.
            if named := _OPENING_NAME.match(answer, opening.start()):
                return [*names, named[1][1:-1]]
        else:
            names += endpoints(value)
    return names
