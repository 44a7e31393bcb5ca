"""Rewrite JSON schemas. No function here changes its argument."""

import re
from collections.abc import Callable
from typing import Any

from router_core.errors import InputError

Schema = dict[str, Any]

_DATA = {"const", "default", "enum", "examples"}
_BY_NAME = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_LEAST, _MOST = ("minItems", "minProperties"), ("maxItems", "maxProperties")
_MAX_COUNTS = 20_000  # llguidance writes a rule for each possible item, at about 1 KB
_MAX_PROPERTIES = 5_000
_MAX_PATTERN = 10_000  # characters
_MAX_NESTED_REPEATS = 10_000  # a host name's pattern has 63 by 127
_PATTERN_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\\\[\]])*+\]|\{(?P<counts>[0-9]++,?[0-9]*+)\}|.")
_VALUE_RULES = {
    "pattern",
    "format",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
}


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to a schema and to each one inside it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema

    def inside(key: str, value: Any) -> Any:
        if key in _BY_NAME and isinstance(value, dict):
            return {name: rewritten(own, change) for name, own in value.items()}
        return value if key in _DATA else rewritten(value, change)

    return change({key: inside(key, value) for key, value in schema.items()})


def bounded(schema: Schema, unreachable: int) -> Schema:
    """Refuse a schema that is plainly too large, and drop the upper limits that no reply can reach.

    Generated schemas often have `maxItems: 2147483647`.
    """
    total = 0.0

    def change(part: Schema) -> Schema:
        nonlocal total
        counts = {key: part[key] for key in (*_LEAST, *_MOST) if isinstance(part.get(key), int | float)}
        needless = {key for key in _MOST if counts.get(key, 0) >= unreachable}
        most = max([0, *(count for key, count in counts.items() if key not in needless)])
        if most > _MAX_COUNTS - total:
            raise InputError(f"The schema's counts of items and properties add up to over {_MAX_COUNTS}.")
        total += most
        if len(_named(part, "properties")) > _MAX_PROPERTIES:
            raise InputError(f"An object of the schema has over {_MAX_PROPERTIES} properties.")
        for pattern in [part.get("pattern"), *_named(part, "patternProperties")]:
            if isinstance(pattern, str):
                _check_pattern(pattern)
        return {key: value for key, value in part.items() if key not in needless}

    return rewritten(schema, change)


def _named(part: Schema, key: str) -> Schema:
    return part[key] if isinstance(part.get(key), dict) else {}


def _check_pattern(pattern: str) -> None:
    """A counted repeat of counted repeats can match in so many ways that llguidance gives up mid-reply."""
    if len(pattern) > _MAX_PATTERN:
        raise InputError(f"A pattern of the schema has over {_MAX_PATTERN} characters.")
    groups, last = [1], 1  # the most repeats inside each open group, and inside the last item
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append(1)
        if counts := piece["counts"]:
            inside, count = last, max(1, *(int(number[:12]) for number in re.findall("[0-9]+", counts)))
            last = inside * count
            if inside > 1 and count > 1 and last > _MAX_NESTED_REPEATS:
                raise InputError(f"The nested repeats of a pattern multiply to over {_MAX_NESTED_REPEATS}.")
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
        groups[-1] = max(groups[-1], last)


def without_value_rules(schema: Schema) -> Schema:
    """Keeps the structure and the types."""
    return rewritten(schema, lambda part: {k: value for k, value in part.items() if k not in _VALUE_RULES})


def moved(schema: Schema, place: str) -> Schema:
    """With its references corrected for a new place inside another schema."""

    def change(part: Schema) -> Schema:
        if isinstance(target := part.get("$ref"), str) and (target == "#" or target.startswith("#/")):
            part["$ref"] = place + target[1:]
        return {key: value for key, value in part.items() if key not in ("$id", "$schema")}

    return rewritten(schema, change)


def in_declared_order(value: Any, schema: Schema) -> Any:
    """Sort each object's keys like those of the schema's object that is most like it."""
    orders: list[list[str]] = [[]]

    def collect(part: Schema) -> Schema:
        orders.append([*part["properties"]] if isinstance(part.get("properties"), dict) else [])
        return part

    def sort(item: Any) -> Any:
        if not isinstance(item, dict):
            return [*map(sort, item)] if isinstance(item, list) else item
        order = max(orders, key=lambda keys: (len(item.keys() & keys), -len(keys)))
        return {key: sort(item[key]) for key in [*order, *item] if key in item}

    rewritten(schema, collect)
    return sort(value)
