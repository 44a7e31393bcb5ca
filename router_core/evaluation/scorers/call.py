"""Score whole function calls: their names and their arguments."""

from typing import Any

from router_core.data.calls import Call, read_calls
from router_core.data.sample import Sample
from router_core.evaluation.scorers.json_value import same_json

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def call_match(sample: Sample, answer: str) -> float:
    """1 if the answer makes the gold answer's calls, in any order, and no other."""
    wanted, made = wanted_and_made(sample, answer)
    if len(wanted) != len(made):
        return 0.0
    for call in wanted:
        same = (
            i
            for i, own in enumerate(made)
            if own.name == call.name and same_json(call.arguments, own.arguments)
        )
        if (index := next(same, None)) is None:
            return 0.0
        del made[index]
    return 1.0


def wanted_and_made(sample: Sample, answer: str) -> tuple[list[Call], list[Call]]:
    """The gold answer's calls, and the answer's. The gold calls stand in for tools that the row lacks."""
    wanted = read_calls(sample.answer)
    return wanted, read_calls(answer, [*sample.tools, *map(_as_tool, wanted)])


def _as_tool(call: Call) -> dict[str, Any]:
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    properties = {key: {"type": _TYPES.get(type(value))} for key, value in arguments.items()}
    return {"name": call.name, "parameters": {"properties": properties}}
