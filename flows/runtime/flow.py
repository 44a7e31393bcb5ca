"""The decorator that makes a function one of our Prefect flows."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext, TaskRunContext

from flows.runtime.outage import surviving_outages
from flows.runtime.server import prefect_server

P = ParamSpec("P")
R = TypeVar("R")


class ManagedFlow(Flow[P, R]):
    """A flow that checks or starts its Prefect server, and finishes even if that server dies.

    A Prefect worker runs a deployment without calling the flow object, so it keeps Prefect's own behaviour.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if FlowRunContext.get() or TaskRunContext.get():  # a subflow shares its caller's server and client
            return super().__call__(*args, **kwargs)
        with prefect_server(), surviving_outages():
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> Flow[P, R]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)  # Prefect always builds a plain Flow
        return copy


def managed_flow(
    name: str, run_name: str | Callable[[], str] | None = None
) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """`run_name` is Prefect's `flow_run_name`."""
    return lambda function: ManagedFlow(function, name=name, flow_run_name=run_name, persist_result=False)
