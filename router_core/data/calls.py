"""Function calls written as JSON."""

from typing import Any

_CALL_KEYS = {"name", "arguments", "parameters", "args", "input", "id", "type"}


def endpoints(value: Any) -> list[str]:
    """The names in a decoded call or list of calls; empty for anything else."""
    names = []
    for call in _calls(value):
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        names.append(call["name"])
    return names


def is_call(value: Any) -> bool:
    """Whether a decoded answer is a call, and not just a record such as {"name": "Ada", "age": 36}."""
    return bool(endpoints(value)) and all(call.keys() <= _CALL_KEYS for call in _calls(value))


def _calls(value: Any) -> list[Any]:
    # OpenAI's tool calls wrap each one in {"function": ...}.
    calls = value if isinstance(value, list) else [value]
    return [call.get("function", call) if isinstance(call, dict) else call for call in calls]
