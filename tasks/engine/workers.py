"""Where a heavy task runs: in this process, in one worker process per device, or on Ray."""

import logging
import math
import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cached_property, partial
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from prefect import Task
from prefect.context import SettingsContext, get_settings_context, serialize_context
from prefect.futures import PrefectFuture
from prefect.settings import (
    PREFECT_API_REQUEST_TIMEOUT,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    temporary_settings,
)
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner

from router_core.errors import InputError, require
from router_core.loggers import is_set_up
from router_core.team import Team
from tasks.engine.config import ComputeConfig
from tasks.engine.devices import share_out, start_worker
from tasks.engine.event_files import require_tensorboard
from tasks.engine.step import Weight
from tasks.engine.teams import Member, MemberTask, train_on_ray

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
        require("ray", "compute.ray_address", "prefect_ray", "pandas")  # Ray Train needs pandas
    if config.tensorboard:
        require_tensorboard()


def ray_options(needs: Weight, config: ComputeConfig, cluster: dict[str, float]) -> dict[str, float]:
    gpus = float(cluster.get("GPU", 0) > 0) if config.ray_gpus is None else config.ray_gpus
    return {
        "num_gpus": gpus if needs in ("gpu", "all_gpus") else 0,
        "max_calls": 0,  # see `_keep_ray_worker`
        # For a lost node, and for each idle worker that ends because it has another GPU.
        "max_retries": max(config.retries, 1) + int(cluster.get("GPU", 0)),
    }


class Workers(ExitStack):
    """The workers of one run. No process is started, and Ray is not contacted, until a task needs it."""

    def __init__(self, config: ComputeConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def elsewhere(self) -> bool:
        return bool(self.config.ray_address) or self.count > 1

    @property
    def count(self) -> int:
        """On Ray, no more than the cluster has room for now."""
        wanted = self.config.workers
        if not self.config.ray_address:
            return wanted or 1
        cluster = self._cluster()
        gpus = ray_options("gpu", self.config, cluster)["num_gpus"]
        room = int(min(cluster.get("CPU", 0), cluster.get("GPU", 0) / gpus if gpus else math.inf))
        return max(1, min(wanted or (room if gpus else 1), room))

    def restart(self) -> None:
        """End the worker processes, and free their devices. The next task starts new ones."""
        if "_runner" in vars(self) and not self.config.ray_address:
            self.__exit__(BrokenProcessPool, BrokenProcessPool(), None)
            del self._runner

    def run_as_team(self, task_of: MemberTask) -> Any:
        """Run a task on every worker, and return the leader's result. The first failure ends them all."""
        size, _ = self.count, self._runner  # which must start with the run's own settings
        with temporary_settings(_WORKER_SETTINGS):
            if not self.config.ray_address:
                return self._run_in_processes(task_of, size)

            import ray

            gpus = ray_options("gpu", self.config, self._cluster())["num_gpus"]
            launcher = ray.remote(train_on_ray).options(num_cpus=0, max_retries=0)  # a client cannot do it
            try:
                return ray.get(launcher.remote(task_of, serialize_context(), size, gpus))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

    def _run_in_processes(self, task_of: MemberTask, size: int) -> Any:
        ended: SimpleQueue[PrefectFuture[Any]] = SimpleQueue()
        with TemporaryDirectory() as folder:
            store = partial(_file_store, f"{folder}/store", size)
            has_own_gpu = torch.cuda.device_count() >= size  # NCCL refuses to share one
            members = (Member(Team(rank, size), store, "127.0.0.1", has_own_gpu) for rank in range(size))
            futures = [self._runner.submit(task_of(member), {}) for member in members]
            for future in futures:
                future.add_done_callback(ended.put)
            try:
                for _ in futures:
                    ended.get().result()
            except Exception:
                self.restart()
                raise
        return futures[0].result()

    def _run_here(self, task: Task[[], Any]) -> Any:
        self.restart()
        return task()

    def _cluster(self) -> dict[str, float]:
        import ray

        assert self._runner  # which connects
        return ray.cluster_resources()

    def submit(self, task: Task[[], Any], needs: Weight) -> Callable[[], Any]:
        """Return a function that waits for the task's result. A task for this process runs in that call."""
        if needs == "light" or not self.elsewhere:
            return task
        if needs == "all_gpus" and not self.config.ray_address:
            return partial(self._run_here, task)
        runner = self._runner
        with temporary_settings(_WORKER_SETTINGS):  # Prefect sends the current settings along with the task
            if not self.config.ray_address:
                return runner.submit(task, {}).result

            from prefect_ray.context import remote_options

            options = ray_options(needs, self.config, self._cluster())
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
            initargs=(
                share_out(self.count),
                max(1, torch.get_num_threads() // self.count),
                theirs,
                is_set_up(),
            ),
        )

        def end_workers_on_error(error_type: type[BaseException] | None, *_: object) -> None:
            if error_type:  # such as Ctrl-C or SIGTERM: Prefect would wait for the running tasks to finish
                _abandon_messages(runner)
                ours.close()

        self.enter_context(runner)
        self.push(end_workers_on_error)
        return runner


def _file_store(path: str, size: int) -> dist.Store:
    return dist.FileStore(path, size)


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
