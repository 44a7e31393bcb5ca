"""The method as a plain library. The names exported here are the public Python API."""

from router_core.data.sample import Sample
from router_core.data.source import read_samples
from router_core.errors import InputError

__all__ = ["InputError", "Sample", "read_samples"]
