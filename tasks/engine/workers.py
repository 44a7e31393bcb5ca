"""Where a heavy task runs: in this process, in one worker process per device, or on Ray."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from prefect import Task
from prefect.context import SettingsContext, get_settings_context
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from router_core.errors import InputError, require
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import share_out, start_worker
from tasks.engine.event_files import require_tensorboard
from tasks.engine.step import Weight

# A worker asks the Prefect server only for display purposes, so it must not fail or wait if that is down.
_WORKER_SETTINGS: dict[Any, Any] = {
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False,
    PREFECT_CLIENT_MAX_RETRIES: 0,
    PREFECT_API_REQUEST_TIMEOUT: 10,
}
_RAY_IDLE_SECONDS = 3  # Ray sends a waiting task at once, and a new process takes longer to load a model
_ray_devices: list[str | None] = []
_ray_timers: list[threading.Timer] = []


def check_compute(config: ComputeConfig) -> None:
    if config.ray_address:
        require("ray", "compute.ray_address", "prefect_ray")
    if config.tensorboard:
        require_tensorboard()


def ray_options(needs: Weight, config: ComputeConfig, cluster: dict[str, float]) -> dict[str, float]:
    gpus = float(cluster.get("GPU", 0) > 0) if config.ray_gpus is None else config.ray_gpus
    return {
        "num_gpus": gpus if needs == "gpu" else 0,
        "max_calls": 0,  # see `_keep_ray_worker`
        # For a lost node, and for each idle worker that ends because it has another GPU.
        "max_retries": max(config.retries, 1) + int(cluster.get("GPU", 0)),
    }


class Workers(ExitStack):
    """The workers of one run. No process is started, and Ray is not contacted, until a task needs it."""

    def __init__(self, config: ComputeConfig) -> None:
        super().__init__()
        self.config, self.count = config, config.workers or 1

    @property
    def elsewhere(self) -> bool:
        return bool(self.config.ray_address) or self.count > 1

    def restart(self) -> None:
        """Replace the pool after one of its processes has died."""
        _abandon_messages(self._runner)
        self.close()
        del self._runner

    def submit(self, task: Task[[], Any], needs: Weight) -> Callable[[], Any]:
        """Return a function that waits for the task's result. A task for this process runs in that call."""
        if needs == "light" or not self.elsewhere:
            return task
        runner = self._runner
        with temporary_settings(_WORKER_SETTINGS):  # Prefect sends the current settings along with the task
            if not self.config.ray_address:
                return runner.submit(task, {}).result

            import ray
            from prefect_ray.context import remote_options

            options = ray_options(needs, self.config, ray.cluster_resources())
            _keep_ray_worker(task, has_gpu=options["num_gpus"] > 0)
            with remote_options(**options):
                return runner.submit(task, {}).result

    @cached_property
    def _runner(self) -> TaskRunner[Any]:
        if not self.config.ray_address:
            return self._start_processes()

        from prefect_ray import RayTaskRunner

        quiet = {"log_to_driver": False, "logging_level": logging.WARNING}  # tasks log to Prefect
        try:
            return self.enter_context(RayTaskRunner(self.config.ray_address, quiet))
        except ConnectionError as error:
            raise InputError(f"Cannot reach Ray at {self.config.ray_address}: {error}") from None

    def _start_processes(self) -> TaskRunner[Any]:
        theirs, ours = map(self.enter_context, multiprocessing.Pipe(duplex=False))
        runner = ProcessPoolTaskRunner(
            self.count,
            [partial(_use_settings_in_thread, get_settings_context())],
            initializer=start_worker,
            initargs=(share_out(self.count), max(1, torch.get_num_threads() // self.count), theirs),
        )

        def end_workers_on_error(error_type: type[BaseException] | None, *_: object) -> None:
            if error_type:  # such as Ctrl-C or SIGTERM: Prefect would wait for the running tasks to finish
                _abandon_messages(runner)
                ours.close()

        self.enter_context(runner)
        self.push(end_workers_on_error)
        return runner


def _use_settings_in_thread(settings: SettingsContext) -> Callable[..., tuple[str, Any]]:
    """Prefect calls this once, in the thread that forwards the workers' events and logs to the server.

    That thread does not inherit the run's settings. Without our server's URL it would start another server.
    """
    settings.model_copy().__enter__()  # for the life of the thread
    return lambda message_type, message: (message_type, message)


def _abandon_messages(runner: TaskRunner[Any]) -> None:
    """A dead worker may hold the lock of Prefect's private message queue, and exiting would wait for it."""
    if queue := getattr(runner, "_subprocess_message_queue", None):
        queue.cancel_join_thread()


def _keep_ray_worker(task: Task[[], Any], has_gpu: bool) -> None:
    """Let a Ray worker keep its model from one GPU task to the next.

    By default Ray ends a worker after each such task, because an idle worker would keep its GPU memory, and
    because a process cannot move to another GPU. These hooks end the worker in just those two cases.
    """

    def on_start(*_: Any, **__: Any) -> None:
        _begin_ray_task(has_gpu)

    task.on_running(on_start)
    task.on_completion(_end_when_idle)
    task.on_failure(_end_when_idle)


def _begin_ray_task(has_gpu: bool) -> None:
    while _ray_timers:
        _ray_timers.pop().cancel()
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if _ray_devices and not (has_gpu and devices == _ray_devices[0]):
        os._exit(1)  # Ray then runs the task in another process
    if has_gpu:
        _ray_devices[:] = [devices]


def _end_when_idle(*_: Any, **__: Any) -> None:
    if _ray_devices:
        _ray_timers.append(timer := threading.Timer(_RAY_IDLE_SECONDS, os._exit, [0]))
        timer.daemon = True
        timer.start()
