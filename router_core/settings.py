"""The base of every config section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)

from router_core.errors import InputError, suggest

T = TypeVar("T")


class _OrOne:
    """Prefect holds a deployment's parameters to the JSON schema, so that must allow a single value too."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        several = handler(schema)
        return {"anyOf": [several, several["items"]]}


# A list without repeats, for which a single value may stand: `layers: 14` is `layers: [14]`.
Several = Annotated[
    list[T],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(lambda values: list(dict.fromkeys(values))),
    _OrOne(),
]
SeveralOrAuto = Literal["auto"] | Annotated[Several[T], Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Settings(BaseModel):
    """Plain, frozen, serialisable data that is checked when built."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    operational: ClassVar[frozenset[str]] = frozenset()
    """Fields that decide where or how fast a result is computed, but not what it is."""

    def identity(self) -> dict[str, Any]:
        """The fields that a result depends on."""
        return self.model_dump(mode="json", exclude=set(self.operational))

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build from what a user wrote. Every fault is named by its dotted key in one `InputError`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = []
            for fault in error.errors():
                if "literal['auto']" in fault["loc"]:
                    continue  # the list's own fault says more
                key = ".".join(str(part) for part in fault["loc"] if not str(part).startswith("function-"))
                message = fault["msg"].removeprefix("Value error, ")
                if fault["type"] not in ("value_error", "missing"):
                    message += f", not {fault['input']!r}"
                faults.append(f"{key}: {message}" if key else message)
            raise InputError("; ".join(faults)) from None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return values
