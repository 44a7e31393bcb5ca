"""Each worker has its own GPU, and keeps its model there. The GPUs are only names here."""

import os
from queue import SimpleQueue

import psutil
import pytest
from prefect import task
from services import ray_cluster, until

from router_core import InputError
from tasks.engine import devices
from tasks.engine.config import ComputeConfig
from tasks.engine.workers import Workers


def test_a_worker_takes_its_gpu_before_any_task_is_imported(monkeypatch):
    seen, queue = [], SimpleQueue()
    queue.put("5")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("torch.cuda.init", lambda: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]))
    for name, value in {
        "_own": [],
        "SENDER_LOGGERS": (),
        "_end_with_parent": id,
        "signal.signal": max,
    }.items():
        monkeypatch.setattr(f"tasks.engine.devices.{name}", (lambda *_: None) if callable(value) else value)
    devices.start_worker(queue, devices.torch.get_num_threads(), None, False)
    assert seen == ["5"]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(InputError, match="used CUDA before it was given its own GPU"):
        devices.use_own_device()


@pytest.mark.operations
def test_a_ray_worker_runs_several_gpu_tasks_and_ends_when_idle(tmp_path, monkeypatch, prefect_api):
    def process():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    with (
        ray_cluster(tmp_path, monkeypatch, gpus=1) as (address, _),
        Workers(ComputeConfig(ray_address=address)) as workers,
    ):
        found = [result() for result in [workers.submit(task(process), "gpu") for _ in range(8)]]
        assert len(set(found)) < 8 and {device for _, device in found} == {"0"}  # 8 by Ray's default
        until(lambda: not any(psutil.pid_exists(pid) for pid, _ in found))
        assert workers.submit(task(process), "gpu")() not in found
