"""Reshape a config section's JSON schema for Prefect, which draws a form from it and checks the values."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_FIRST = ("sources", "backbone", "path", "model")  # the form sorts by `position`, whose default is 0
_TITLES = {"array": "List", "null": "Not set", "integer": "Number", "number": "Number", "string": "Text"}


def shape_for_forms(section: Schema) -> None:
    """The schema accepts the same values afterwards."""
    for name, setting in section.get("properties", {}).items():
        if name in _FIRST:
            setting["position"] = _FIRST.index(name) - len(_FIRST)
        if "anyOf" not in setting and setting.get("type") != "number":
            setting |= _take_bounds(setting)
            continue
        choices = list(_choices(setting.pop("anyOf", None) or [{"type": setting.pop("type")}]))
        kinds = {choice.get("type") for choice in choices}
        # A bound inside a choice would be reported as "not valid under any of the given schemas".
        for choice in choices:
            setting |= _take_bounds(choice)
            if bounds := _take_bounds(choice.get("items", {})):
                setting |= {"if": {"type": "array"}, "then": {"items": bounds}}
            if "type" in choice:
                choice.setdefault("title", choice.get("const") or _TITLES.get(choice["type"], choice["type"]))
        # The V1 UI's number field takes only multiples of 0.01. It shows a text field for `oneOf`.
        setting["oneOf" if "number" in kinds else "anyOf"] = choices


def _choices(alternatives: list[Schema]) -> Iterator[Schema]:
    """Without nesting, which the form can only show as raw JSON."""
    for alternative in alternatives:
        shared = {key: value for key, value in alternative.items() if key != "anyOf"}
        for choice in _choices(alternative["anyOf"]) if "anyOf" in alternative else [{}]:
            yield choice | shared


def _take_bounds(schema: Schema) -> Schema:
    bounds = {key: schema.pop(key) for key in _BOUNDS if key in schema}
    if schema.get("type") == "integer" and "exclusiveMinimum" in bounds:
        bounds["minimum"] = bounds.pop("exclusiveMinimum") + 1
    return bounds
