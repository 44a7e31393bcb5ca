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
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
from services import BIN, free_port, running, until
from studies import small_config, values

pytestmark = pytest.mark.operations

WARNING = "Prefect could not be told"
MARK = "FUNNEL_ROUTER_TEST_RUN"
ENDLESS = {"recipe": "paper", "width": 8, "epochs": 10**5, "checkpoint_seconds": 0.5}
IMPORTS = """
import json, pathlib
from flows.config import StudyConfig
from flows.study import study
from flows.train import train
config = StudyConfig.parse(json.loads(pathlib.Path("study.json").read_text()))
"""
STUDY_COMMAND = [BIN / "funnel-router", "study", "study.json"]


def python(code):
    return [sys.executable, "-c", IMPORTS + code]


class Run:
    """A command in its own folder. Its environment marks every process that it starts, orphans too."""

    def __init__(self, process, folder, mark):
        self.process, self.folder, self.mark = process, folder, mark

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
def start(tmp_path, tiny):
    @contextmanager
    def started(command, api=None, **changes):
        (tmp_path / "study.json").write_text(json.dumps(small_config(tmp_path, tiny("llama"), **changes)))
        environment = {MARK: uuid.uuid4().hex, "PREFECT_HOME": str(tmp_path / "home")}
        environment |= {"PREFECT_API_URL": api} if api else {}
        # If the tests run as a shell's background job, their children would ignore Ctrl-C.
        options = {
            "start_new_session": True,
            "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        }
        with running(command, tmp_path / "log", environment, cwd=tmp_path, **options) as process:
            run = Run(process, tmp_path, environment[MARK])
            try:
                yield run
            finally:
                for member in run.processes():
                    with suppress(psutil.NoSuchProcess):
                        member.kill()

    return started


@pytest.fixture
def own_server(tmp_path):
    """A server as a user starts one: its process and its URL."""
    port = free_port()
    command = [BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]
    with running(command, tmp_path / "server.log", {"PREFECT_HOME": str(tmp_path / "server")}) as server:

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


def test_training_does_not_wait_for_a_frozen_server(start, tmp_path):
    def last_checkpoint():
        with suppress(FileNotFoundError):  # a draft was renamed meanwhile
            return max((path.stat().st_mtime for path in tmp_path.glob("workspace/checkpoints/*")), default=0)
        return 0

    with start(STUDY_COMMAND, funnel=ENDLESS) as run:
        run.wait_for("workspace/checkpoints/*")
        (server,) = run.servers()
        server.suspend()
        reported = time.time() + 15  # a task reports its progress every 10 seconds
        assert until(lambda: last_checkpoint() > reported, 60)


@pytest.mark.parametrize(
    ("command", "workers", "stop"),
    [
        pytest.param(python("study(config)"), 1, signal.SIGKILL, id="python-kill"),
        pytest.param(STUDY_COMMAND, 2, signal.SIGKILL, id="workers-kill"),
        pytest.param(STUDY_COMMAND, 2, signal.SIGTERM, id="workers-terminate"),
        pytest.param(STUDY_COMMAND, 2, signal.SIGINT, id="workers-ctrl-c"),
    ],
)
def test_a_stopped_run_leaves_no_process(start, command, workers, stop):
    with start(command, funnel=ENDLESS, compute={"workers": workers}) as run:
        run.wait_for("workspace/checkpoints/*")
        if workers > 1 and stop == signal.SIGKILL:
            time.sleep(20)  # time for Prefect to start a second server, if the workers' events make it do so
        assert run.servers()
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if stop == signal.SIGINT else os.kill)(run.process.pid, stop)
        assert run.exit_code(90) != 0
        assert run.survivors() == []
    assert "Traceback" not in run.log


def test_a_command_names_an_unreachable_server_in_one_line(start, closed_port, tmp_path):
    with start(STUDY_COMMAND, f"http://me:secret@127.0.0.1:{closed_port}/api") as run:
        assert run.exit_code() == 1
    assert run.log.splitlines()[:-1] == ["Loading the libraries ..."], run.log
    assert f"http://127.0.0.1:{closed_port}/api" in run.log and "unset PREFECT_API_URL" in run.log
    assert "secret" not in run.log
    assert not (tmp_path / "workspace").exists()


def test_a_python_call_says_what_is_wrong_with_the_server(start, closed_port, web_server, tmp_path):
    causes = {
        f"127.0.0.1:{closed_port}/api": "cannot be reached",
        f"{web_server}/200": "is not a Prefect API",
        f"{web_server}/404": "is not a Prefect API",
        f"{web_server}/401": "PREFECT_API_KEY",
    }
    code = f"""
from prefect.settings import PREFECT_API_URL, temporary_settings
from router_core import InputError
for address in {list(causes)}:
    with temporary_settings({{PREFECT_API_URL: "http://me:secret@" + address}}):
        try:
            train(config, "bundle")
        except InputError as error:
            print("Refused:", error)
"""
    with start(python(code)) as run:
        assert run.exit_code() == 0, run.log
    errors = [line for line in run.log.splitlines() if line.startswith("Refused:")]
    for error, (address, cause) in zip(errors, causes.items(), strict=True):
        assert f"http://{address}" in error and cause in error
    assert "secret" not in run.log
    assert not (tmp_path / "workspace").exists()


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
