"""Links from the Prefect UI to the runs' reports, and the web server that `make pool` starts for them.

A browser does not follow a `file://` link from a web page, and Prefect cannot store an HTML page.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound

from router_core.errors import InputError
from storage.workspace import Workspace

# A Prefect variable: the address of a web server that has the files of `reports/`.
VARIABLE = "funnel_router_reports_url"
_LABEL = "funnel-router.workspace"
_LINK = re.compile(r"/([\w-]+\.html)\?run=([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.ASCII)


def link_report(workspace: Workspace, run_id: str) -> str | None:
    """The address of the current flow run's report. None if its Prefect server knows of no web server."""
    context = FlowRunContext.get()
    if not (context and context.flow_run and isinstance(client := context.client, SyncPrefectClient)):
        return None
    if not (variable := client.read_variable_by_name(VARIABLE)):
        return None
    client.update_flow_run_labels(context.flow_run.id, {_LABEL: workspace.location("")})
    return f"{quote(str(variable.value).rstrip('/'), ':/%')}/{run_id}.html?run={context.flow_run.id}"


@contextmanager
def serving_reports(client: SyncPrefectClient, port: int) -> Iterator[str]:
    """Yields the server's address. It serves only reports, from the workspace that the linking run used."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if (page := _linked_report(client, self.path)) is None:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Open a report from its run in the Prefect UI")
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _linked_report(client: SyncPrefectClient, path: str) -> bytes | None:
    if not (link := _LINK.fullmatch(path)):
        return None
    try:
        workspace = Workspace.open(str(client.read_flow_run(UUID(link[2])).labels[_LABEL]))
        return workspace.fs.cat_file(workspace.path(f"reports/{link[1]}"))
    except (ObjectNotFound, KeyError, InputError, FileNotFoundError):
        return None
