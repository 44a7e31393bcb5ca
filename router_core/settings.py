"""The base of every config section."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)

from router_core.errors import InputError, suggest
from router_core.extensions import REFERENCE_PATTERN
from router_core.form_schema import shape_for_forms

T = TypeVar("T")


class _OrOne:
    """Prefect checks a deployment's parameters against the JSON schema, so it must allow one value too."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        several = handler(schema)
        return {"anyOf": [several, deepcopy(several["items"])]}


@dataclass(frozen=True, eq=False)
class NameOrReference:
    """Marks a text setting that takes a built-in method's name, or a reference to the user's own code."""

    names: Collection[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        named = {"type": "string", "title": "Built in", "enum": list(self.names)}
        return {"anyOf": [named, {"type": "string", "title": "Your own", "pattern": REFERENCE_PATTERN}]}

    def _check(self, value: str) -> str:
        if value not in self.names and not re.match(REFERENCE_PATTERN, value):
            known = ", ".join(map(repr, self.names))
            raise ValueError(f"it must be {known}, module:function or FILE.py:function, not {value!r}")
        return value


@dataclass(frozen=True)
class AddedLater:
    """Marks a field that an earlier release did not have: `Annotated[str, AddedLater("none")]`.

    While the field has `old_value` it is left out of cache keys, so users keep their cached results. That is
    the value which gives the earlier release's behaviour. It need not be the default.
    """

    old_value: Any


# A list without repeats. A single value is accepted too: `layers: 14` means `layers: [14]`.
Several = Annotated[
    list[T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(lambda values: list(dict.fromkeys(values))),
    _OrOne(),
]
SeveralOrAuto = Literal["auto"] | Annotated[Several[T], Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def list_faults(error: ValidationError, within: str | None = None) -> str:
    """Each bad value with its dotted key. `within` is put in front of the keys."""
    faults = []
    for fault in error.errors():
        if "literal['auto']" in fault["loc"]:
            continue  # the error for the list form is the more useful one
        parts = [str(part) for part in ([within] if within else []) + list(fault["loc"])]
        key = ".".join(part for part in parts if not part.startswith("function-"))
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] not in ("value_error", "missing"):
            message += f", not {fault['input']!r}"
        faults.append(f"{key}: {message}" if key else message)
    return "; ".join(faults)


class Settings(BaseModel):
    """Plain, frozen, serialisable data that is checked when built."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=shape_for_forms,
    )

    operational: ClassVar[frozenset[str]] = frozenset()
    """Fields that decide where or how fast a result is computed, but not what it is."""

    def identity(self) -> dict[str, Any]:
        """The fields that a result depends on, as they go into a cache key."""
        values, fields = self.model_dump(mode="json", exclude=set(self.operational)), type(self).model_fields
        return {
            name: value for name, value in values.items() if AddedLater(value) not in fields[name].metadata
        }

    @classmethod
    def parse(cls, values: "Mapping[str, Any] | Settings") -> Self:
        """Build from what a user wrote. One `InputError` lists every bad value with its dotted key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(list_faults(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return values
