"""Bring the workers of one task together, with torch.distributed. On a cluster, Ray Train starts them.

A member that fails just leaves, and whoever started the team ends the others. So none waits for good, and the
first error is the real one.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Any, cast

import psutil
import torch.distributed as dist
from prefect import Task
from prefect.task_engine import run_task_sync

from router_core.team import TEAM, Team

_PATIENCE = timedelta(days=30)  # the leader may wait for a lock that another run holds


@dataclass(frozen=True)
class Member:
    team: Team
    store: Callable[[], dist.Store]
    """Where the members find each other."""
    address: str
    """It listens only on the network interface that has this address."""
    has_own_gpu: bool


MemberTask = Callable[[Member], Task[[], Any]]


@contextmanager
def joined(member: Member) -> Iterator[None]:
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == member.address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    team, backend = member.team, "nccl" if member.has_own_gpu else "gloo"
    dist.init_process_group(backend, None, _PATIENCE, team.size, team.rank, member.store())
    token = TEAM.set(team)
    try:
        yield
    finally:
        TEAM.reset(token)
    team.gather(None)
    dist.destroy_process_group()


def train_on_ray(task_of: MemberTask, context: dict[str, Any], size: int, gpus: float) -> Any:
    """Run it as a Ray task. Returns the leader's result. `context` is Prefect's, serialised."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    from ray.train.v2.api.exceptions import WorkerGroupError
    from ray.train.v2.api.result import Result

    def work() -> Any:
        return run_task_sync(task_of(_ray_member(gpus >= 1)), context=context)

    resources = {"CPU": 1.0} | ({"GPU": gpus} if gpus else {})
    scaling = ScalingConfig(num_workers=size, use_gpu=gpus > 0, resources_per_worker=resources)
    with TemporaryDirectory() as unused:  # our checkpoints are in the workspace
        trainer = DataParallelTrainer(work, scaling_config=scaling, run_config=RunConfig(storage_path=unused))
        try:
            return cast(Result, trainer.fit()).return_value
        except WorkerGroupError as error:
            raise next(iter(error.worker_failures.values()), error) from None


def _ray_member(has_own_gpu: bool) -> Member:
    """`TorchTrainer` would listen on every interface, and show each worker all the GPUs of its node."""
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    team = Team(context.get_world_rank(), context.get_world_size())
    listener = socket.create_server((address, 0)) if team.leads else None
    host, port = broadcast_from_rank_zero(listener and listener.getsockname())
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(host, port, team.size, team.leads, master_listen_fd=descriptor)
    return Member(team, lambda: store, address, has_own_gpu)
