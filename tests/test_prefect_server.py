"""A Prefect server that dies, freezes or was never there, and runs that are stopped from outside."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from services import BIN, free_port, prefect_home, running, until
from studies import small_config, values

from flows.config import StudyConfig
from flows.train import train
from router_core import InputError

pytestmark = pytest.mark.operations

WARNING = "Prefect could not be told"
MARK = "FUNNEL_ROUTER_TEST_RUN"
ENDLESS = {"recipe": "paper", "width": 8, "epochs": 10**5, "checkpoint_seconds": 0.5}
IMPORTS = """
import json, pathlib
from flows.config import StudyConfig
from flows.study import study
config = StudyConfig.parse(json.loads(pathlib.Path("study.json").read_text()))
"""
STUDY_COMMAND = [BIN / "funnel-router", "study", "study.json"]


def python(code):
    return [sys.executable, "-c", IMPORTS + code]


class Run:
    """A command in its own folder. Its environment marks every process that it starts, orphans too."""

    def __init__(self, process, folder, mark):
        self.process, self.folder, self.mark = process, folder, mark
        self.started = datetime.now(UTC).isoformat()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def processes(self):
        marked = [
            p for p in psutil.process_iter(["environ"]) if self.mark in (p.info["environ"] or {}).values()
        ]
        return [p for p in marked if p.is_running()]

    def servers(self):
        listening = {c.pid for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN}
        return [p for p in self.processes() if p.pid in listening]

    def has_heard_from_training(self):
        """Whether the events and the log of the task that never ends have reached a server of this run."""
        task = {"name": {"like_": "funnel"}, "start_time": {"after_": self.started}}
        for server in self.servers():
            port = next(c.laddr.port for c in server.net_connections() if c.status == psutil.CONN_LISTEN)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60) as api:
                ids = [run["id"] for run in api.post("/task_runs/filter", json={"task_runs": task}).json()]
                if ids and api.post("/logs/filter", json={"logs": {"task_run_id": {"any_": ids}}}).json():
                    return True
        return False

    def wait_for(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return list(self.folder.glob(pattern))

        until(found, 400)

    def exit_code(self, seconds=240):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"Still running after {seconds} s:\n{self.log[-2000:]}")

    def survivors(self):
        with suppress(AssertionError):
            until(lambda: not self.processes(), 60)
        return [" ".join(p.cmdline()) for p in self.processes()]


@pytest.fixture
def start(tmp_path, tiny, prefect_api):
    @contextmanager
    def started(command, api=None, **changes):
        (tmp_path / "study.json").write_text(json.dumps(small_config(tmp_path, tiny("llama"), **changes)))
        environment = {MARK: uuid.uuid4().hex, "PREFECT_HOME": prefect_home(tmp_path / "home")}
        environment |= {"PREFECT_API_URL": api} if api else {}
        with running(command, tmp_path / "log", environment, cwd=tmp_path, start_new_session=True) as process:
            run = Run(process, tmp_path, environment[MARK])
            try:
                yield run
            finally:
                for member in run.processes():
                    with suppress(psutil.NoSuchProcess):
                        member.kill()

    return started


@pytest.fixture
def own_server(tmp_path, prefect_api):
    """A server as a user starts one: its process and its URL."""
    port = free_port()
    command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]
    with running(
        command, tmp_path / "server.log", {"PREFECT_HOME": prefect_home(tmp_path / "server")}
    ) as server:

        def answers():
            assert server.poll() is None, (tmp_path / "server.log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/api/health").is_success

        until(answers)
        yield server, f"http://127.0.0.1:{port}/api"


@pytest.fixture
def closed_port():
    """Bound, so that nobody else can take it, but not listening."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def web_server():
    """The address of a server that is not Prefect. The first part of a path is the status to answer with."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(int(self.path.split("/")[1]))
            self.end_headers()
            self.wfile.write(b"<html></html>")

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_train_writes_its_bundle_though_the_temporary_server_dies(start, tiny, tmp_path):
    settings = ["partition.k=2", "partition.reducer=none", "funnel.recipe=paper", "funnel.width=8"]
    settings += ["funnel.epochs=2", "layers=[1]", "backbone.max_answer_tokens=4", "experts.steps=2"]
    settings += ["backbone.max_cut_rows=1"]
    command = [BIN / "funnel-router", "train", "calls.jsonl", "quiz.jsonl", "--model", tiny("llama")]
    with start([*command, "--out", "bundle", *(f"--set={setting}" for setting in settings)]) as run:
        run.wait_for("workspace/artifacts/samples/*")
        (server,) = run.servers()
        server.kill()
        assert run.exit_code() == 0, run.log
        assert run.survivors() == []
    assert list((tmp_path / "bundle").glob("*.json"))
    assert run.log.count(WARNING) == 1
    assert "Traceback" not in run.log and "| prefect" not in run.log


@pytest.mark.long
def test_a_python_call_with_workers_returns_though_the_users_server_dies(start, own_server, tmp_path):
    """The workers start after the server has died. A copy of a flow must behave like the flow."""
    server, api = own_server
    code = """
state = study.with_options(name="copy")(config, until="partition", return_state=True)
print("Result:", state.name, state.result())
"""
    with start(python(code), api, compute={"workers": 2}) as run:
        run.wait_for("workspace/runs/*")
        server.kill()
        assert run.exit_code() == 0, run.log
    ((run_id,),) = values(tmp_path / "workspace", "SELECT run_id FROM runs")
    assert f"Result: Completed {run_id}" in run.log
    assert run.log.count(WARNING) == 1
    assert "Traceback" not in run.log and "ERROR" not in run.log


def assert_stops_cleanly(run, stop):
    assert run.servers()
    # A terminal sends Ctrl-C to the whole process group.
    (os.killpg if stop == signal.SIGINT else os.kill)(run.process.pid, stop)
    assert run.exit_code(90) != 0
    assert run.survivors() == []
    assert "Traceback" not in run.log


def test_training_does_not_wait_for_a_frozen_server_and_a_killed_call_leaves_no_process(start, tmp_path):
    def last_checkpoint():
        with suppress(FileNotFoundError):  # a draft was renamed meanwhile
            return max((path.stat().st_mtime for path in tmp_path.glob("workspace/checkpoints/*")), default=0)
        return 0

    with start(python("study(config)"), funnel=ENDLESS) as run:
        run.wait_for("workspace/checkpoints/*")
        (server,) = run.servers()
        server.suspend()
        reported = time.time() + 15  # a task reports its progress every 10 seconds
        assert until(lambda: last_checkpoint() > reported, 60)
        server.resume()
        assert_stops_cleanly(run, signal.SIGKILL)


@pytest.mark.parametrize(
    "stop",
    [
        signal.SIGKILL,
        *(pytest.param(stop, marks=pytest.mark.long) for stop in (signal.SIGTERM, signal.SIGINT)),
    ],
    ids=["kill", "terminate", "ctrl-c"],
)
def test_a_stopped_run_with_workers_leaves_no_process(start, stop):
    with start(STUDY_COMMAND, funnel=ENDLESS, compute={"workers": 2}) as run:
        run.wait_for("workspace/checkpoints/*")
        if stop == signal.SIGKILL:  # a worker's events must not make Prefect start a second server
            until(run.has_heard_from_training, pause=1)
            assert len(run.servers()) == 1
        assert_stops_cleanly(run, stop)


def test_a_command_names_an_unreachable_server_in_one_line(start, closed_port, tmp_path):
    with start(STUDY_COMMAND, f"http://me:secret@127.0.0.1:{closed_port}/api") as run:
        assert run.exit_code() == 1
    assert run.log.splitlines()[:-1] == ["Loading the libraries ..."], run.log
    assert f"http://127.0.0.1:{closed_port}/api" in run.log and "unset PREFECT_API_URL" in run.log
    assert "secret" not in run.log
    assert not (tmp_path / "workspace").exists()


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (None, "cannot be reached"),
        (200, "is not a Prefect API"),
        (404, "is not a Prefect API"),
        (401, "PREFECT_API_KEY"),
    ],
)
def test_a_python_call_says_what_is_wrong_with_the_server(
    tiny, closed_port, web_server, tmp_path, capfd, caplog, status, cause
):
    address = f"{web_server}/{status}" if status else f"127.0.0.1:{closed_port}/api"
    config = StudyConfig.parse(small_config(tmp_path, tiny("llama")))
    with (
        temporary_settings({PREFECT_API_URL: f"http://me:secret@{address}"}),
        pytest.raises(InputError, match=cause) as raised,
    ):
        train(config, str(tmp_path / "bundle"), str(tmp_path / "workspace"))
    assert f"http://{address}" in str(raised.value)
    assert "secret" not in f"{raised.value} {capfd.readouterr()} {caplog.text}"
    assert not (tmp_path / "workspace").exists()


@pytest.mark.long
def test_two_first_runs_can_start_at_once_and_run_side_by_side(tmp_path):
    code = """
import pathlib, sys, time
from flows.runtime.server import prefect_server
with prefect_server():
    pathlib.Path(sys.argv[1] + ".up").touch()
    while len(list(pathlib.Path().glob("*.up"))) < 2:
        time.sleep(0.1)
"""
    home = {"PREFECT_HOME": str(tmp_path / "home")}
    with (
        running([sys.executable, "-c", code, "a"], tmp_path / "a", home, cwd=tmp_path) as first,
        running([sys.executable, "-c", code, "b"], tmp_path / "b", home, cwd=tmp_path) as second,
    ):
        assert (first.wait(400), second.wait(60)) == (0, 0)
