"""Let a run finish when its Prefect server stops answering. The server only displays the run."""

import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State
from prefect.client.schemas.responses import OrchestrationResult, SetStateStatus, StateAcceptDetails
from prefect.context import SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectException
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL

from router_core.errors import Unavailable
from tasks.engine.monitoring import SENDER_LOGGERS, in_background

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 20  # long enough for a server to restart
_ANSWER_AGAIN_SECONDS = 5  # when the previous request got no answer


class ServerLost(Unavailable):
    """A request to the Prefect server got no answer. The user has already been warned."""


def without_password(url: str) -> str:
    return re.sub(r"^(\w+://)?.*@", r"\1", url)


class _Client(SyncPrefectClient):
    """Prefect's own client retries each request for minutes, and then fails the flow."""

    def __init__(self, url: str) -> None:
        super().__init__(url, auth_string=PREFECT_API_AUTH_STRING.value(), api_key=PREFECT_API_KEY.value())
        self.shown_url, self.lost = without_password(url), False
        self._warned = threading.Lock()

    def request(self, *args: Any, **kwargs: Any) -> httpx.Response:
        sending = in_background(partial(super().request, *args, **kwargs))
        try:
            response = sending.result(_ANSWER_AGAIN_SECONDS if self.lost else ANSWER_SECONDS)
        except (TimeoutError, httpx.HTTPError) as error:
            if isinstance(error, httpx.HTTPStatusError) and not error.response.is_server_error:
                raise
            self.lost = True
            self.warn_once()
            raise ServerLost(
                f"The Prefect server at {self.shown_url} stopped answering. "
                "Finished work is kept; run again for the rest."
            ) from None
        self.lost = False
        return response

    def set_flow_run_state(
        self, flow_run_id: UUID | str, state: State[Any], force: bool = False
    ) -> OrchestrationResult[Any]:
        """If the server cannot record how the run ended, the run still ends that way."""
        try:
            return super().set_flow_run_state(flow_run_id, state, force)
        except (ServerLost, PrefectException):  # a server that restarted may no longer know the run
            if not state.is_final():
                raise
            self.warn_once()
            return OrchestrationResult(
                state=state, status=SetStateStatus.ACCEPT, details=StateAcceptDetails()
            )

    def warn_once(self) -> None:
        if self._warned.acquire(blocking=False):
            # An empty context keeps this message from being sent to the server too.
            Context().run(
                logger.warning,
                "Prefect could not be told about this run, so the server at %s may show only part of it; "
                "the results in the workspace are not affected.",
                self.shown_url,
            )

    def replace_complaint(self, record: logging.LogRecord) -> bool:
        """A log filter: one warning in place of Prefect's two messages per undelivered event."""
        if record.levelno >= logging.WARNING:
            self.warn_once()
        return record.levelno < logging.WARNING


@contextmanager
def surviving_outages() -> Iterator[None]:
    """For one flow run. Events that pile up during an outage are sent if the server returns in time."""
    context = SyncClientContext()
    context.client = client = _Client(PREFECT_API_URL.value())
    with ExitStack() as stack:
        for sender in map(logging.getLogger, SENDER_LOGGERS):
            sender.addFilter(client.replace_complaint)
            stack.callback(sender.removeFilter, client.replace_complaint)
        # Otherwise Prefect writes straight to stderr about each batch of logs that it cannot send.
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False
        try:
            with context:
                yield
        finally:
            if client.lost:
                stop_sending(seconds=0)


def stop_sending(seconds: float) -> None:
    """Give Prefect this long to send its queued events and logs, and drop the rest.

    At exit it would try each event for 7 seconds or more. It has no public way to cancel that.
    """
    services = list(EventsWorker._instances.values())  # type: ignore[misc]
    senders = [service for service in services if isinstance(service, EventsWorker | APILogWorker)]
    tasks = [sender._task for sender in senders if sender._task]
    # In threads, because `drain` does not wait when it is called in an event loop, as in a notebook.
    if seconds:
        wait([in_background(sender.drain) for sender in senders], seconds)
    for _ in range(ANSWER_SECONDS):  # more than once, because closing a frozen connection waits too
        for task in tasks:
            task.get_loop().call_soon_threadsafe(task.cancel)
        if not wait([in_background(sender.drain) for sender in senders], 1).not_done:
            break
