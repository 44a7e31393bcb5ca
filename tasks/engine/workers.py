"""Where a heavy task runs: here, in a process for each device, or on Ray."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from prefect import Task
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from router_core.errors import InputError, require
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import share_out, start_worker
from tasks.engine.step import Weight


def check_compute(config: ComputeConfig) -> None:
    if config.ray_address:
        require("ray", "compute.ray_address", "prefect_ray")


def ray_options(needs: Weight, config: ComputeConfig, cluster: dict[str, float]) -> dict[str, float]:
    gpus = float(cluster.get("GPU", 0) > 0) if config.ray_gpus is None else config.ray_gpus
    return {
        "num_gpus": gpus if needs == "gpu" else 0,
        "max_retries": max(config.retries, 1),  # for a lost node
    }


class Workers(ExitStack):
    """Nothing is started or contacted before the first heavy task."""

    def __init__(self, config: ComputeConfig) -> None:
        super().__init__()
        self.config, self.count = config, config.workers or 1

    @property
    def elsewhere(self) -> bool:
        return bool(self.config.ray_address) or self.count > 1

    def restart(self) -> None:
        # The dead worker may hold the lock of Prefect's message queue, which would keep us from ever exiting.
        if queue := getattr(self._runner, "_subprocess_message_queue", None):
            queue.cancel_join_thread()
        self.close()
        del self._runner

    def submit(self, task: Task[[], Any], needs: Weight) -> Callable[[], Any]:
        """Returns what waits for the task's result. Without other workers, that runs it."""
        if needs == "light" or not self.elsewhere:
            return task
        runner = self._runner
        if not self.config.ray_address:
            return runner.submit(task, {}).result

        import ray
        from prefect_ray.context import remote_options

        with remote_options(**ray_options(needs, self.config, ray.cluster_resources())):
            return runner.submit(task, {}).result

    @cached_property
    def _runner(self) -> TaskRunner[Any]:
        if not self.config.ray_address:
            count = self.count
            shares = share_out(count), max(1, torch.get_num_threads() // count)
            return self.enter_context(ProcessPoolTaskRunner(count, initializer=start_worker, initargs=shares))

        from prefect_ray import RayTaskRunner

        quiet = {"log_to_driver": False, "logging_level": logging.WARNING}  # tasks log to Prefect
        try:
            return self.enter_context(RayTaskRunner(self.config.ray_address, quiet))
        except ConnectionError as error:
            raise InputError(f"Cannot reach Ray at {self.config.ray_address}: {error}") from None
