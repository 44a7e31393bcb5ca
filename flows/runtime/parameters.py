"""Check a flow's parameters. Prefect's own check would report them in pydantic's internal names."""

from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from prefect.exceptions import ParameterTypeError
from pydantic import TypeAdapter, ValidationError

from router_core.errors import InputError
from router_core.settings import list_faults


class BadParameter(InputError, ParameterTypeError):
    """Also the exception that Prefect's check raises, for a caller that catches that one."""


def checked(function: Callable[..., Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters with the types that `function` declares. A worker gets them as plain JSON."""
    types, values = get_type_hints(function, include_extras=True), {}
    for name, value in parameters.items():
        try:
            values[name] = TypeAdapter(types.get(name, Any)).validate_python(value)
        except ValidationError as error:
            raise BadParameter(list_faults(error, within=None if name == "config" else name)) from None
    return values
