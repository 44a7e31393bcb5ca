"""Real kills, workers, servers and clusters: `make test-operations`."""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import s3fs
import yaml
from playwright.sync_api import sync_playwright
from pools import started_pool
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from services import BIN, family, is_alive, kill, minio_server, ray_cluster, running, s3_server, until
from stub import a_call, endpoint
from studies import small_config, tables, values, written
from tiny import DEMO_ROWS, write_jsonl

from flows import pool as pool_command
from flows.config import StudyConfig
from flows.study import study
from router_core import read_samples
from storage.locks import lock
from storage.workspace import Workspace

pytestmark = pytest.mark.operations

KILLS = int(os.environ.get("FUNNEL_ROUTER_KILLS", 4))
DEPLOYMENTS = Path(__file__).parents[1] / "prefect.yaml"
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


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=() if seed == KILLS // 2 else pytest.mark.long) for seed in range(KILLS)],
)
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


@pytest.mark.long
def test_two_runs_that_want_the_same_artifacts_train_each_once(config, undisturbed, tmp_path, prefect_api):
    processes = [started(config, tmp_path, prefect_api) for _ in range(2)]
    first_seen = set()
    while any(process.is_alive() for process in processes):
        first_seen |= written(tmp_path)
        time.sleep(0.05)
    assert [process.exitcode for process in processes] == [0, 0]
    assert first_seen <= written(tmp_path)
    assert tables(tmp_path) == undisturbed[0]


@pytest.mark.long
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


@pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on the PATH")
def test_on_a_real_s3_server_a_lock_has_one_holder(tmp_path, monkeypatch):
    monkeypatch.setattr("storage.locks.LEASE_SECONDS", 3.0)
    events, together = [], threading.Barrier(6)

    def hold(_):
        together.wait(60)
        with lock(workspace, "key"):
            events.append("in")
            time.sleep(0.05)
            events.append("out")

    with minio_server(tmp_path, monkeypatch), ThreadPoolExecutor(6) as holders:
        s3fs.S3FileSystem().mkdir("bucket")
        workspace = Workspace.create("s3://bucket/w")
        list(holders.map(hold, range(6)))
    assert events == ["in", "out"] * 6


@pytest.fixture(scope="class")
def pool(config, tmp_path_factory, prefect_api):
    """The shipped deployments, with a tiny model and small settings."""
    folder = tmp_path_factory.mktemp("pool")
    project = yaml.safe_load(DEPLOYMENTS.read_text())
    sources = [{"path": str(write_jsonl(folder / "week.jsonl", DEMO_ROWS[::5]))}]
    with endpoint(a_call) as (url, _):
        experts = {"total_steps": 6, "ship": "experts"}
        quick = {
            "partition": {"k": 2},
            "funnel": {"recipe": "paper", "width": 8, "epochs": 1},
            "experts": experts,
        }
        changes = {
            "nightly": config,
            "new-bundle": {"backbone": config["backbone"], "sources": sources} | quick,
            "weekly-retraining": {"backbone": {"model": config["backbone"]["model"]}, "sources": sources},
            "routing-latency": config | {"latency": {"prompt_tokens": 17, "repeats": 1}},
            "synthetic-data": {"endpoint": {"url": url}, "rows": 3},
        }
        for entry in project["deployments"]:
            entry["parameters"]["config"] = entry["parameters"]["config"] | changes[entry["name"]]
        (folder / "prefect.yaml").write_text(yaml.safe_dump(project))
        with started_pool(folder) as pool:
            yield pool


@pytest.fixture(scope="class")
def train_run(pool):
    return pool.ended(pool.start("train/new-bundle", name="my first try"))


def result(run):
    assert run["state_type"] == "COMPLETED", run["log"]
    return run["artifacts"]["funnel-router-result"]["data"]


class TestThePool:
    """One server and one worker. The last test stops them."""

    @pytest.mark.long
    def test_a_scheduled_run_completes_and_the_next_computes_nothing(self, pool, undisturbed):
        workspace = pool.folder / "workspace"
        first = pool.ended(pool.start_next_scheduled("study/nightly"))
        before = written(workspace)
        second = pool.ended(pool.start_next_scheduled("study/nightly"))
        assert (first["auto_scheduled"], first["name"]) == (True, "small")
        assert (tables(workspace), written(workspace)) == (undisturbed[0], before)
        assert values(workspace, "SELECT DISTINCT state FROM tasks") == [("cached",)]
        ids = [run_id for (run_id,) in values(workspace, "SELECT run_id FROM history.runs ORDER BY started")]
        for run, run_id in zip((first, second), ids, strict=True):
            assert f"/{run_id}.html?run={run['id']})" in result(run) and "the base model" in result(run)

    def test_train_shows_its_stages_and_results(self, pool, train_run):
        page = result(train_run)
        assert train_run["name"] == "my first try"
        assert train_run["state"]["message"].startswith("Recommendation: ")
        assert train_run["state"]["message"] in page and "One adapter" in page
        assert f"Bundle: `{pool.folder}/workspace/bundle`" in page
        scores = json.loads(train_run["artifacts"]["funnel-router-scores"]["data"])
        assert {row["system"].split(" (")[0] for row in scores} == {
            "Experts",
            "Base model",
            "One adapter",
            "Lookup without a model",
        }
        assert {"samples", "measure", "lora", "answers", "scores"} <= {
            n.split()[0] for n in train_run["tasks"]
        }
        assert re.search(r"train-bundle: \d+ train, \d+ validation, \d+ test samples", train_run["log"])

    @pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
    def test_in_a_browser_a_runs_page_leads_to_its_report(self, pool, train_run):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-quic"]
            )
            page = browser.new_page()
            page.set_default_timeout(120_000)
            own = (f"{pool.url}/", f"{pool.reports_url}/")
            page.context.route(lambda url: not url.startswith(own), lambda route: route.abort())
            page.add_locator_handler(page.get_by_role("button", name="Skip"), lambda button: button.click())
            page.goto(f"{pool.url}/v2/runs/flow-run/{train_run['id']}?tab=Artifacts")
            page.get_by_text("funnel-router-result").click()
            page.get_by_role("link", name="Open this run's report").click()
            page.wait_for_selector("body.drawn")
            assert train_run["state"]["message"].removeprefix("Recommendation: ") in page.inner_text("body")

    def test_the_weekly_retraining_shows_what_it_did_and_the_checks_decision(self, pool, train_run):
        manifest = pool.folder / "workspace/bundle/bundle.json"
        before = manifest.read_text()
        write_jsonl(pool.folder / "week.jsonl", [*DEMO_ROWS[::5], *DEMO_ROWS[1::30]])
        run = pool.ended(pool.start_next_scheduled("train/weekly-retraining"))
        assert re.search(r"Retrained \d of 3 experts", result(run)) and "So it replaces that one." in result(
            run
        )
        assert (run["name"], run["state_name"]) == ("retrain-bundle", "Completed")
        assert manifest.read_text() != before and "ignore" not in run["log"]

    @pytest.mark.long
    def test_latency_shows_its_timings(self, pool):
        run = pool.ended(pool.start("latency/routing-latency"))
        timings = json.loads(run["artifacts"]["funnel-router-latency"]["data"])
        assert {"none", "funnel"} <= {row["method"] for row in timings}
        assert "### Latency" in result(run) and "### Scores" not in result(run)

    @pytest.mark.long
    def test_synthesize_says_what_it_wrote(self, pool):
        run, out = pool.ended(pool.start("synthesize/synthetic-data")), pool.folder / "function_calls.jsonl"
        assert f"Wrote 3 rows to `{out}`" in result(run) and len(read_samples(out)) == 3

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (
                {"sources": [{"path": "absent.jsonl"}]},
                r"absent\.jsonl: cannot be read \(No such file or directory\)\.",
            ),
            pytest.param(
                {"partition": {"k": [0]}},
                r"partition\.k\.0: Input should be greater than 0, not 0",
                marks=pytest.mark.long,
            ),
        ],
        ids=["missing file", "K of 0"],
    )
    def test_bad_input_fails_in_one_sentence(self, pool, change, message):
        parameters = {"config": pool.deployment("train/new-bundle")["parameters"]["config"] | change}
        run = pool.ended(
            pool.start("train/new-bundle", parameters=parameters, enforce_parameter_schema=False)
        )
        assert run["state_name"] == "Failed" and re.fullmatch(message, run["state"]["message"])
        assert run["state"]["message"] in run["log"]
        assert "Traceback" not in run["log"] and "Traceback" not in pool.log

    def test_the_form_refuses_a_k_of_0(self, pool):
        deployment = pool.deployment("train/new-bundle")
        parameters = {"config": deployment["parameters"]["config"] | {"partition": {"k": [0]}}}
        refusal = pool.api.post(
            f"/deployments/{deployment['id']}/create_flow_run", json={"parameters": parameters}
        )
        assert re.search(r"partition\.k.* 0 is less than the minimum of 1$", refusal.json()["detail"])

    def test_it_takes_every_submission_while_others_write(self, pool):
        later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
        with ThreadPoolExecutor(8) as people:
            assert len({*people.map(lambda _: pool.start("train/new-bundle", state=later), range(24))}) == 24

    def test_deploying_again_names_the_edits_that_it_replaces(self, pool, monkeypatch, capsys):
        listed = yaml.safe_load((pool.folder / "prefect.yaml").read_text())["deployments"]
        assert {d["name"] for d in pool.post("/deployments/filter")} == {d["name"] for d in listed}
        edited = pool.deployment("train/new-bundle")
        parameters = edited["parameters"] | {"out": "mine", "examples": 2}
        parameters["config"]["sources"][0]["encoding"] = "utf-8-sig"  # the form saves the defaults too
        pool.api.patch(f"/deployments/{edited['id']}", json={"parameters": parameters}).raise_for_status()

        monkeypatch.chdir(pool.folder)
        monkeypatch.setenv("PREFECT_API_URL", f"{pool.url}/api")
        with SyncPrefectClient(f"{pool.url}/api") as client:
            pool_command._deploy(client)
        assert sorted(capsys.readouterr().out.splitlines()[1:]) == [
            "  train/new-bundle: parameters.examples was 2, and is now not set.",
            "  train/new-bundle: parameters.out was 'mine', and is now 'workspace/bundle'.",
        ]

    def test_stopping_it_ends_its_run_and_leaves_no_process(self, pool, config):
        assert_run_ends_with(pool, config, signal.SIGTERM)


def assert_run_ends_with(pool, config, stop):
    endless = config | {"funnel": config["funnel"] | {"epochs": 10**5}}
    run_id = pool.start("study/nightly", parameters={"config": endless, "workspace": "stopped"})
    pool.wait(lambda: list(pool.folder.glob("stopped/checkpoints/*")))
    waiting, members = pool.start("study/nightly", parameters={"config": config}), family(pool.process)
    try:
        pool.process.send_signal(stop)
        assert pool.process.wait(120) == (-stop if stop == signal.SIGKILL else 0)
        assert until(lambda: not any(map(is_alive, members)), 30)
    finally:
        for member in filter(is_alive, members):
            kill(member)
    assert "Broken pipe" not in pool.log and "--force" not in pool.log
    if stop != signal.SIGKILL:
        assert (pool.stored_state(run_id), pool.stored_state(waiting)) == ("CRASHED", "SCHEDULED")
        assert values(pool.folder / "stopped", "SELECT state FROM history.runs") == [("interrupted",)]


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_run_ends_with_its_pool(config, tmp_path, prefect_api, stop):
    shutil.copy(DEPLOYMENTS, tmp_path)
    with started_pool(tmp_path) as pool:
        assert_run_ends_with(pool, config, stop)


@pytest.mark.parametrize(("on_signal", "code"), [("sleep 1; exit 7", 7), ("", -signal.SIGKILL)])
def test_a_stopped_pool_waits_for_its_worker_and_kills_one_that_stays(tmp_path, monkeypatch, on_signal, code):
    monkeypatch.setattr(pool_command, "_PREFECT", ["sh", "-c"])
    monkeypatch.setattr(pool_command, "_GRACE_SECONDS", 5)
    script = f"trap '{on_signal}' TERM; touch \"$0\"; while :; do sleep 0.1; done"
    with suppress(KeyboardInterrupt), pool_command._running(script, str(tmp_path / "ready")) as worker:
        until((tmp_path / "ready").exists)
        raise KeyboardInterrupt
    assert worker.poll() == code


@pytest.mark.long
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
    assert until(lambda: not is_alive(worker), 30)
