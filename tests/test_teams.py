"""Several workers share one adapter's steps, in processes with gloo and on a Ray cluster."""

import shutil
from contextlib import nullcontext, suppress

import psutil
import pytest
import torch
import yaml
from prefect import flow, task
from prefect.settings import PREFECT_API_URL, temporary_settings
from safetensors.torch import load_file
from services import BIN, family, is_alive, ray_cluster, running, until
from studies import small_config, values

from flows.config import StudyConfig
from flows.study import study
from router_core.experts.config import default_batch_size
from router_core.team import Team
from tasks.engine.config import ComputeConfig
from tasks.engine.teams import joined
from tasks.engine.workers import Workers


def test_members_get_each_item_once_and_about_equal_loads():
    costs = [90, 10, 10, 40, 50, 20, 30, 50]
    shares = [Team(rank, 3).share(costs) for rank in range(3)]
    assert sorted(place for share in shares for place in share) == list(range(8))
    assert [sum(costs[place] for place in share) for share in shares] == [100, 100, 100]
    assert [Team(rank, 3).share([5]) for rank in range(3)] == [[0], [], []]


def test_the_default_batch_grows_with_the_data():
    assert [*map(default_batch_size, (20, 15_999, 16_000, 70_000, 10**7))] == [8, 8, 16, 64, 128]


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny):
    """With dropout, and a batch that two workers cannot halve."""
    config = small_config(
        tmp_path_factory.mktemp("data"), tiny("llama"), partition={"k": [1], "reducer": "none"}
    )
    experts = {"total_steps": 90, "batch_size": 5, "learning_rate": 0.002, "checkpoint_seconds": 0}
    return config | {
        "experts": experts | {"baselines": []},
        "compute": {"retry_seconds": 0, "tensorboard": True},
    }


def results(workspace):
    losses = values(workspace, "SELECT loss FROM adapter_curves ORDER BY COLUMNS(* EXCLUDE loss)")
    files = [f for f in workspace.glob("artifacts/adapter/*/*.safetensors") if f.stem != "optimizer"]
    weights = {file.parent.name: load_file(file) for file in files}  # by cache key
    return losses, weights, values(workspace, "SELECT sample_id, answer FROM answers ORDER BY ALL")


@pytest.fixture(scope="module")
def alone(config, tmp_path_factory, prefect_api):
    with temporary_settings({PREFECT_API_URL: prefect_api}):
        study(StudyConfig.parse(config), str(workspace := tmp_path_factory.mktemp("alone")))
    return results(workspace)


def assert_agree(found, expected):
    assert len(expected[0]) > 20 and len(expected[1]) == 2 and expected[2]
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(found[1], expected[1], atol=1e-3, rtol=0)
    assert found[2] == expected[2]


class Runs:
    def __init__(self, config, folder, api, *flags):
        (folder / "study.yaml").write_text(yaml.safe_dump(config))
        self.folder, self.api, self.flags = folder, api, flags

    def start(self, workspace, workers=2):
        command = [BIN / "funnel-router", "study", self.folder / "study.yaml", "--workspace", workspace]
        command += [f"--set=compute.workers={workers}", *self.flags]
        return running(command, self.folder / "log", {"PREFECT_API_URL": self.api})

    def finish(self, process):
        assert process.wait(900) == 0, (self.folder / "log").read_text()

    def wait_for_a_step(self, process, workspace):
        def stamps():
            assert process.poll() is None, (self.folder / "log").read_text()
            with suppress(FileNotFoundError):
                return [file.stat().st_mtime_ns for file in workspace.glob("checkpoints/*")]

        before = stamps()
        until(lambda: stamps() not in (before, None), 600, pause=0.02)


def named(processes, word):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


@pytest.mark.operations
def test_two_workers_give_the_results_of_one_though_one_is_killed(config, alone, tmp_path, prefect_api):
    runs, workspace = Runs(config, tmp_path, prefect_api), tmp_path / "w"
    with runs.start(workspace) as process:
        runs.wait_for_a_step(process, workspace)
        first, second = named(family(process), "spawn_main")
        listening = [c for own in (first, second) for c in own.net_connections() if c.status == "LISTEN"]
        second.kill()
        runs.finish(process)
    log = (tmp_path / "log").read_text()
    assert "Trying again" in log and "\nlora trunk ...\n" in log and "| INFO" not in log
    assert {own.laddr.ip for own in listening} == {"127.0.0.1"}
    assert_agree(results(workspace), alone)


@pytest.mark.long
@pytest.mark.operations
@pytest.mark.parametrize("on_ray", [False, True], ids=["processes", "ray"])
def test_killing_a_rank_and_then_the_flow_changes_no_weight(
    config, alone, tmp_path, prefect_api, monkeypatch, on_ray
):
    with ray_cluster(tmp_path, monkeypatch) if on_ray else nullcontext((None, ())) as (address, nodes):
        runs = Runs(config, tmp_path, prefect_api, *([f"--set=compute.ray_address={address}"] * on_ray))
        calm, killed = tmp_path / "calm", tmp_path / "killed"
        with runs.start(calm) as process:
            runs.finish(process)

        def ranks():
            if not on_ray:
                return named(family(process), "spawn_main")
            return [rank for node in nodes for rank in named(family(node), "RayTrainWorker")]

        with runs.start(killed) as process:
            runs.wait_for_a_step(process, killed)
            first, second = ranks()
            listening = [c for own in (first, second) for c in own.net_connections() if c.status == "LISTEN"]
            second.kill()
            until(lambda: not is_alive(first))
            runs.wait_for_a_step(process, killed)
            members = ranks()
            process.kill()
            until(lambda: not any(map(is_alive, members)))
        assert not list(killed.glob("artifacts/adapter/*"))
        fewer = shutil.copytree(killed, tmp_path / "fewer")
        for workspace, workers in ((killed, 2), (fewer, 1)):
            with runs.start(workspace, workers) as process:
                runs.finish(process)
    assert {own.laddr.ip.removeprefix("::ffff:") for own in listening} == {"127.0.0.1"}
    torch.testing.assert_close(results(killed)[:2], results(calm)[:2], atol=0, rtol=0)
    assert_agree(results(calm), alone)
    assert_agree(results(fewer), alone)


@pytest.mark.long
@pytest.mark.operations
def test_a_member_that_runs_out_of_memory_ends_the_others_with_its_error(prefect_api):
    def task_of(member):
        def work():
            with joined(member):
                if member.team.rank:
                    raise torch.OutOfMemoryError("no room")
                member.team.gather(None)

        return task(work)

    @flow
    def run():
        with Workers(ComputeConfig(workers=2)) as workers:
            with pytest.raises(torch.OutOfMemoryError, match="no room"):
                workers.run_as_team(task_of)
            return named(psutil.Process().children(), "spawn_main")

    with temporary_settings({PREFECT_API_URL: prefect_api}):
        assert run() == []
