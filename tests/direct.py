"""Run flows as plain functions: the same Builder, Jobs and run records, but quickly.

There is no Prefect server, so no retry, task result or page in the UI. No report is written, and the
database is built when a test queries it. The map shows the first two dimensions, without t-SNE. A test about
any of these has the marker `real_run`.
"""

from contextlib import contextmanager, nullcontext
from inspect import signature, unwrap

import pytest

from flows.runtime.flow import ManagedFlow, checked
from flows.runtime.server import prefect_server as real_server
from storage.warehouse import DATABASE
from tasks.engine.monitoring import forward_logs
from tasks.engine.workers import Workers

__all__ = ["direct_runs", "real_server"]


@contextmanager
def direct_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ManagedFlow, "__call__", _call_flow)
        patch.setattr(Workers, "submit", _submit)
        patch.setattr("flows.runtime.server.prefect_server", nullcontext)
        patch.setattr("flows.runtime.run.publish", _drop_database)
        patch.setattr("flows.runtime.run.present_run", lambda record: None)
        patch.setattr("tasks.engine.builder.result_storage", lambda workspace: None)
        patch.setattr("tasks.engine.job.shown_in_ui", nullcontext)
        patch.setattr("tasks.stages.partition.clusters.tsne_2d", lambda points, seed: points[:, :2])
        patch.setattr("flows.planning.chats._MEASURED_ROWS", 100)
        yield


def _call_flow(flow, *args, **kwargs):
    function = unwrap(flow.fn)
    forward_logs()
    return function(**checked(function, signature(function).bind(*args, **kwargs).arguments))


def _submit(workers, task, needs):
    assert not workers.elsewhere, "a test with worker processes or Ray needs the marker `real_run`"
    return task.fn


def _drop_database(workspace):
    if workspace.exists(DATABASE):
        workspace.fs.rm_file(workspace.path(DATABASE))
