"""The method as a plain library. The names exported here are the public Python API.

Each is imported on first use, so that one light part of the package never waits for, or needs, the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from router_core.data.loading import read_samples
    from router_core.data.sample import Sample
    from router_core.errors import InputError
    from router_core.inference.request import Route
    from router_core.inference.router import Reply, Router

__all__ = ["InputError", "Reply", "Route", "Router", "Sample", "read_samples"]

_HOMES = {
    "InputError": "errors",
    "Reply": "inference.router",
    "Route": "inference.request",
    "Router": "inference.router",
    "Sample": "data.sample",
    "read_samples": "data.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
