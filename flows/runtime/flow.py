"""The decorator that makes a function one of our Prefect flows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from inspect import signature, unwrap
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext, TaskRunContext

from flows.runtime.outage import surviving_outages
from flows.runtime.parameters import checked
from flows.runtime.server import prefect_server
from flows.runtime.states import final_state
from router_core.errors import InputError
from tasks.engine.monitoring import forward_logs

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
    """`run_name` is Prefect's `flow_run_name`, but a run that a person started keeps its name."""

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @wraps(function)
        def body(*args: Any, **kwargs: Any) -> Any:
            return _run(function, signature(function).bind(*args, **kwargs).arguments)

        naming = (lambda: _run_name(function, run_name)) if isinstance(run_name, str) else run_name
        return ManagedFlow(
            body, name=name, flow_run_name=naming, persist_result=False, validate_parameters=False
        )

    return decorate


def _run(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    """What a worker and a Python call have in common."""
    context = FlowRunContext.get()
    if not (context and context.flow and unwrap(context.flow.fn) is function):  # called as `flow.fn`
        return function(**parameters)
    forward_logs()
    return final_state(lambda: function(**checked(function, parameters)))


def _run_name(function: Callable[..., Any], template: str) -> str:
    context = FlowRunContext.get()
    assert context and context.flow_run
    if context.flow_run.auto_scheduled or not context.flow_run.deployment_id:
        with suppress(InputError):  # the run reports it
            return template.format(**checked(function, context.parameters or {}))
    return context.flow_run.name
