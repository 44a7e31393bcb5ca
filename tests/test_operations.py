"""Real kills, workers, servers and clusters: `make test-operations`."""

import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import s3fs
import yaml
from prefect.settings import PREFECT_API_URL, temporary_settings
from services import BIN, family, free_port, kill, ray_cluster, running, s3_server, until
from studies import small_config, tables, values, written

from flows.config import StudyConfig
from flows.runtime import pool as pool_command
from flows.study import study

pytestmark = pytest.mark.operations

KILLS = int(os.environ.get("FUNNEL_ROUTER_KILLS", 4))
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["flows.study", "transformers.models.llama.modeling_llama"])


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny):
    config = small_config(tmp_path_factory.mktemp("data"), tiny("llama"))
    config["backbone"] |= {"shard_mb": 0.03, "shards_a_task": 12}
    config["funnel"] |= {"batch_size": 8, "epochs": 4, "checkpoint_seconds": 0.05}
    config["experts"] |= {"steps": 40, "checkpoint_seconds": 0.05, "baselines": ["base"]}
    return config


def run(config, workspace, api):
    with temporary_settings({PREFECT_API_URL: api}):
        study(StudyConfig.parse(config), str(workspace))


def started(*arguments):
    (process := PROCESSES.Process(target=run, args=arguments)).start()
    return process


@pytest.fixture(scope="module")
def undisturbed(config, tmp_path_factory, prefect_api):
    """Its tables, and the number of events in its record: about one a task."""
    run(config, workspace := tmp_path_factory.mktemp("undisturbed"), prefect_api)
    return tables(workspace), events(workspace)


def events(workspace):
    return len(list(workspace.glob("runs/*/*.json")))


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment_loses_nothing(config, undisturbed, tmp_path, prefect_api, seed):
    (expected, total), draw = undisturbed, random.Random(seed)
    # One kill in each part of a run, however fast the machine is.
    after = 1 + int((total - 1) * (seed + draw.random()) / KILLS)
    process = started(config, tmp_path, prefect_api)
    until(lambda: events(tmp_path) >= after)
    time.sleep(0.4 * draw.random())
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    finished = written(tmp_path)
    print(f"killed with {len(finished)} artifacts, {len(list(tmp_path.glob('checkpoints/*')))} checkpoints")
    run(config, tmp_path, prefect_api)
    assert tables(tmp_path) == expected
    assert finished <= written(tmp_path)


def test_two_runs_that_want_the_same_artifacts_train_each_once(config, undisturbed, tmp_path, prefect_api):
    processes = [started(config, tmp_path, prefect_api) for _ in range(2)]
    first_seen = set()
    while any(process.is_alive() for process in processes):
        first_seen |= written(tmp_path)
        time.sleep(0.05)
    assert [process.exitcode for process in processes] == [0, 0]
    assert first_seen <= written(tmp_path)
    assert tables(tmp_path) == undisturbed[0]


def test_two_ray_nodes_on_s3_give_the_same_tables_though_one_is_killed(
    config, undisturbed, tmp_path, prefect_api, monkeypatch
):
    with s3_server(tmp_path) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        (bucket := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(config))
        command = [BIN / "funnel-router", "study", tmp_path / "study.yaml", "--workspace", "s3://bucket/w"]
        with (
            ray_cluster(tmp_path, monkeypatch) as (address, (_, victim)),
            running(
                [*command, f"--set=compute.ray_address={address}"],
                tmp_path / "log",
                {"PREFECT_API_URL": prefect_api},
            ) as driver,
        ):

            def training():
                assert driver.poll() is None, (tmp_path / "log").read_text()
                with suppress(psutil.NoSuchProcess):
                    return any(member.cmdline()[:1] == ["ray::adapter"] for member in family(victim))

            until(lambda: training() and bucket.find("bucket/w/checkpoints"))
            ours = {member.pid for member in psutil.Process().children(recursive=True)}
            listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in ours]
            kill(victim)
            assert driver.wait(400) == 0, (tmp_path / "log").read_text()
        assert tables("s3://bucket/w") == undisturbed[0]
        assert bucket.exists("bucket/w/report.html")
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}


def test_a_scheduled_run_completes_on_a_worker_and_the_next_computes_nothing(config, undisturbed, tmp_path):
    project = yaml.safe_load((Path(__file__).parents[1] / "prefect.yaml").read_text())
    nightly = project["deployments"][0]
    nightly["parameters"]["config"], nightly["schedules"][0]["cron"] = config, "* * * * *"
    (tmp_path / "prefect.yaml").write_text(yaml.safe_dump(project))
    port, workspace = free_port(), tmp_path / "workspace"
    environment = {
        "PREFECT_HOME": str(tmp_path / "home"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
        "PREFECT_WORKER_QUERY_SECONDS": "2",
    }
    command = [sys.executable, "-m", "flows.pool", f"--port={port}"]
    with (
        running(command, tmp_path / "log", environment, cwd=tmp_path) as pool,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60) as api,
    ):

        def completed(count):
            assert pool.poll() is None, (tmp_path / "log").read_text()
            with suppress(httpx.TransportError):
                runs = api.post("/flow_runs/filter").json()
                assert not {run["state_type"] for run in runs} & {"FAILED", "CRASHED"}, (
                    tmp_path / "log"
                ).read_text()
                done = [run for run in runs if run["state_type"] == "COMPLETED"]
                return len(done) >= count and done
            return None

        def slowly(count):
            return until(lambda: time.sleep(1) or completed(count), 400)

        assert slowly(1)[0]["auto_scheduled"]
        before = written(workspace)
        slowly(2)
        assert len(api.post("/deployments/filter").json()) == 4
        members = family(pool)
        pool.terminate()
        assert pool.wait(60) == 0
        assert not psutil.wait_procs(members, 30)[1] or all(
            m.status() == "zombie" for m in members if m.is_running()
        )
    assert (tables(workspace), written(workspace)) == (undisturbed[0], before)
    assert values(workspace, "SELECT DISTINCT state FROM tasks") == [("cached",)]


@pytest.mark.parametrize(("on_signal", "code"), [("sleep 1; exit 7", 7), ("", -signal.SIGKILL)])
def test_a_stopped_pool_waits_for_its_worker_and_kills_one_that_stays(tmp_path, monkeypatch, on_signal, code):
    monkeypatch.setattr(pool_command, "_PREFECT", ["sh", "-c"])
    monkeypatch.setattr(pool_command, "_GRACE_SECONDS", 5)
    script = f"trap '{on_signal}' TERM; touch \"$0\"; while :; do sleep 0.1; done"
    with suppress(KeyboardInterrupt), pool_command._running(script, str(tmp_path / "ready")) as worker:
        until((tmp_path / "ready").exists)
        raise KeyboardInterrupt
    assert worker.poll() == code


def test_worker_processes_give_the_same_tables_though_one_is_killed(
    config, undisturbed, tmp_path, prefect_api
):
    process = started(config | {"compute": {"workers": 2}}, tmp_path, prefect_api)
    until(lambda: list(tmp_path.glob("artifacts/adapter/*")))
    members = family(process)[1:]
    workers = [member for member in members if "spawn_main" in " ".join(member.cmdline())]
    assert len(workers) == 2
    workers[0].kill()
    process.join(120)
    process.kill()
    for member in filter(psutil.Process.is_running, members):
        kill(member)  # Prefect stops its own helpers at exit, which a forked process skips
    assert (process.exitcode, tables(tmp_path)) == (0, undisturbed[0])
    assert values(tmp_path, "SELECT count(*) FROM tasks WHERE state = 'failed'") == [(0,)]


def test_a_killed_server_leaves_no_vllm(tmp_path):
    (vllm := tmp_path / "vllm").write_text(f"#!/bin/sh\nsleep 600 &\necho $! > {tmp_path}/pid\nwait\n")
    vllm.chmod(0o755)
    code = (
        "import asyncio; from router_core.vllm.process import *; "
        f"asyncio.run(vllm_server(VllmConfig(executable='{vllm}'), ModelConfig(model='.'), 8, [], "
        f"{{}}).__aenter__())"
    )
    with running([sys.executable, "-c", code], tmp_path / "log", {"TMPDIR": str(tmp_path)}) as process:
        worker = psutil.Process(
            int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        )
        until(lambda: len(family(process)) == 4)
        process.kill()
    assert until(lambda: not worker.is_running() or worker.status() == "zombie", 30)
