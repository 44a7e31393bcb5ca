"""A workspace's database, format version and location."""

import json
import subprocess
import sys

import pytest
from rerun import RESULTS, rebuilt
from studies import rows, values

from flows.config import StudyConfig
from flows.study import study
from router_core import InputError
from storage.workspace import FORMAT_VERSION


@pytest.mark.real_run
def test_an_open_sql_shell_blocks_neither_a_query_nor_a_run(workspace, config):
    shell = "import duckdb, sys; db = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", shell, workspace / "results.duckdb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        assert values(workspace, "SELECT run FROM runs") == [("small",)]
        rebuilt(workspace, config | {"name": "it's {other}"})
        assert values(workspace, "SELECT run FROM runs ORDER BY started") == [("small",), ("it's {other}",)]


def test_the_database_is_rebuilt_from_the_artifacts(first, workspace):
    (workspace / "results.duckdb").unlink()
    assert values(workspace, RESULTS) == values(first, RESULTS) != []


def test_a_newer_workspace_is_refused_and_left_alone(workspace, config):
    assert json.loads((workspace / "workspace.json").read_text()) == {"format_version": FORMAT_VERSION}
    (workspace / "workspace.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for use in (lambda: rebuilt(workspace, config), lambda: rows(workspace, "FROM runs")):
        with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
            use()
    assert len(list((workspace / "runs").iterdir())) == 1


@pytest.mark.real_run
def test_a_workspace_behind_a_url_gives_the_same_results(first, config):
    study(StudyConfig.parse(config), "memory://bucket/workspace")
    assert values("memory://bucket/workspace", RESULTS) == values(first, RESULTS)
