"""Replace what some modules compute, for the length of a `with` block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.nn import Module


@contextmanager
def replaced_forwards(forwards: Mapping[Module, Callable[..., Any]]) -> Iterator[None]:
    """The modules' hooks still run, and such blocks can be nested."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own
