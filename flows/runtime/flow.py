"""Make a function one of our Prefect flows: its parameters are checked, and it ends in a readable state."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from inspect import signature, unwrap
from typing import Any, ParamSpec, TypeVar, get_type_hints

from prefect import Flow, get_run_logger
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import ParameterTypeError
from prefect.states import Completed, Failed, State
from pydantic import TypeAdapter, ValidationError

from flows.runtime.form_words import for_its_reader
from flows.runtime.outage import surviving_outages
from flows.runtime.server import prefect_server
from router_core.errors import InputError
from router_core.processes import end_with_owner
from router_core.settings import list_faults
from tasks.engine.monitoring import forward_logs, is_explained
from tasks.engine.run_bar import counting_from

P = ParamSpec("P")
R = TypeVar("R")

_ENDING: ContextVar[dict[str, Any]] = ContextVar("ending")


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
            with counting_from():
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
    end_with_owner()  # which is `make pool`, if that started the run
    forward_logs()
    return _final_state(lambda: function(**checked(function, parameters)))


def typed_name() -> str | None:
    """The flow run's name, if a person started it from a deployment, as in the Prefect UI."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    return run.name if run and run.deployment_id and not run.auto_scheduled else None


def _run_name(function: Callable[..., Any], template: str) -> str:
    context = FlowRunContext.get()
    assert context and context.flow_run
    if typed_name() is None:
        with suppress(InputError):  # the run reports it
            return template.format(**checked(function, context.parameters or {}))
    return context.flow_run.name


class BadParameter(InputError, ParameterTypeError):
    """Also the exception that Prefect's check raises, for a caller that catches that one."""


def checked(function: Callable[..., Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters with the types that `function` declares. A worker gets them as plain JSON.

    Prefect's own check would report them in pydantic's internal names.
    """
    types, values = get_type_hints(function, include_extras=True), {}
    for name, value in parameters.items():
        try:
            values[name] = TypeAdapter(types.get(name, Any)).validate_python(_without_enter(value))
        except ValidationError as error:
            raise BadParameter(list_faults(error, within=None if name == "config" else name)) from None
    return values


def _without_enter(value: Any) -> Any:
    """In the form, the Enter key adds a line end to a text."""
    if isinstance(value, dict):
        return {key: _without_enter(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_without_enter, value)]
    return value.strip("\r\n") if isinstance(value, str) else value


def complete_as(message: str, name: str = "Completed") -> None:
    """Choose the state that the flow run gets if it returns. The UI shows its name and its message."""
    _ENDING.get({}).update(name=name, message=message)


def _final_state(body: Callable[[], Any]) -> State[Any]:
    """Run `body`. Prefect hands the state's data to a Python caller: it returns a value, and raises an error.

    A bug is not caught here, so Prefect logs its traceback.
    """
    ending: dict[str, Any] = {}
    token = _ENDING.set(ending)
    try:
        result = body()
    except Exception as error:
        if not is_explained(error):
            raise
        get_run_logger().error("%s", message := for_its_reader(str(error)))
        return Failed(message=message, data=error)
    finally:
        _ENDING.reset(token)
    return Completed(data=result, **ending)
