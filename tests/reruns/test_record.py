"""What a run tells of itself, in SQL and in the Prefect UI."""

import re
import time
from importlib.metadata import version

import pytest
from prefect import get_client
from prefect.client.schemas.filters import (
    ArtifactFilter,
    FlowRunFilter,
    LogFilter,
    TaskRunFilter,
    TaskRunFilterName,
)
from prefect.logging.handlers import APILogHandler
from rerun import rebuilt
from studies import values


@pytest.mark.real_run
def test_prefect_shows_a_reused_task_as_cached(workspace, config):
    config["partition"]["k"] = [17]
    for _ in range(2):
        rebuilt(workspace, config, "partition")
    wanted = TaskRunFilter(name=TaskRunFilterName(any_=["partition funnel L1 k17"]))
    with get_client(sync_client=True) as client:
        for _ in range(120):  # task runs reach the server in the background
            states = sorted(run.state_name for run in client.read_task_runs(task_run_filter=wanted))
            if states == ["Cached", "Completed"]:
                break
            time.sleep(0.25)
    assert states == ["Cached", "Completed"]


def test_a_run_records_where_its_results_come_from(first, config):
    assert values(first, "SELECT seed FROM runs") == [(0,)]
    assert values(first, "SELECT version FROM packages WHERE package = 'torch'") == [(version("torch"),)]
    assert values(first, "SELECT role, model, left(revision, 7) FROM models") == [
        ("backbone", config["backbone"]["model"], "sha256:")
    ]
    costs = values(
        first,
        "SELECT task, seconds > 0, peak_memory_mb BETWEEN 100 AND 10000 FROM tasks WHERE stage = 'adapter'",
    )
    assert sorted(costs) == [(f"lora funnel L1 plugin c{cluster}", True, True) for cluster in range(3)]


@pytest.mark.real_run
def test_the_ui_gets_a_tasks_progress_loss_and_pace(workspace, config, monkeypatch):
    monkeypatch.setattr("tasks.engine.monitoring.REPORT_SECONDS", 0)
    config["experts"]["steps"] = 3
    rebuilt(workspace, config | {"name": "watched"})
    APILogHandler().flush()
    with get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": ["watched"]}))
        logs = "\n".join(log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]})))
        bars = client.read_artifacts(
            artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}, type={"any_": ["progress"]})
        )
    assert re.search(r"plugin c1: +67% 2/3 .*step.*loss=\d", logs)
    assert re.search(r"plugin c1: loss \d.* examples per second", logs)
    assert {bar.description: bar.data for bar in bars}["lora funnel L1 plugin c1"] == 100
