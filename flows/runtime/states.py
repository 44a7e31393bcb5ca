"""The state in which a flow run ends. The Prefect UI shows its name in the list of runs, and its message."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from prefect import get_run_logger
from prefect.states import Completed, Failed, State

from tasks.engine.monitoring import is_explained

_ENDING: ContextVar[dict[str, Any]] = ContextVar("ending")


def complete_as(message: str, name: str = "Completed") -> None:
    """Choose the state that the flow run gets if it returns."""
    _ENDING.get({}).update(name=name, message=message)


def final_state(body: Callable[[], Any]) -> State[Any]:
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
        get_run_logger().error("%s", error)
        return Failed(message=str(error), data=error)
    finally:
        _ENDING.reset(token)
    return Completed(data=result, **ending)
