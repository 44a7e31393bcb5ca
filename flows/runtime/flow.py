"""The decorator that makes a function one of our Prefect flows."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect import Flow, flow

P = ParamSpec("P")
R = TypeVar("R")


def managed_flow(
    name: str, run_name: str | Callable[[], str] | None = None
) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """`run_name` is Prefect's `flow_run_name`."""
    return flow(name=name, flow_run_name=run_name, persist_result=False)
