"""The method as a plain library. The names exported here are the public Python API.

Each is imported on first use, so that using a light part does not import torch or transformers.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from router_core.data.loading import read_samples
    from router_core.data.sample import Sample
    from router_core.errors import InputError
    from router_core.inference.request import Route
    from router_core.inference.router import Reply, Router
    from router_core.pooling.fitting import FittedFunnel, fit_funnel

__all__ = ["FittedFunnel", "InputError", "Reply", "Route", "Router", "Sample", "fit_funnel", "read_samples"]

# oneDNN and torch each keep a CPU kernel for the last 1,024 shapes, and most packed batches have a new one.
# Those kernels fragment the heap, until a long run takes twice the memory and time per step.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "64")

_MODULES = {
    "FittedFunnel": "pooling.fitting",
    "InputError": "errors",
    "Reply": "inference.router",
    "Route": "inference.request",
    "Router": "inference.router",
    "Sample": "data.sample",
    "fit_funnel": "pooling.fitting",
    "read_samples": "data.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
