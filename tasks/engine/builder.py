"""Decide which steps need building, and hand those to the workers."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from router_core.backbone.batching import in_batches
from router_core.errors import EngineError, InputError, TasksFailed
from storage.workspace import Workspace, require_space
from tasks.engine.job import Job, result_storage, worth_retrying
from tasks.engine.run_bar import RunBar
from tasks.engine.step import Step
from tasks.engine.workers import Workers

logger = logging.getLogger(__name__)


class Builder:
    """Brings artifacts up to date for one run: inputs first, and each at most once.

    If a step fails, only the steps that depend on it are skipped.
    """

    def __init__(
        self, workspace: Workspace, workers: Workers, listener: Callable[[dict[str, Any]], None]
    ) -> None:
        """`listener` is called with the outcome and the cost of each task."""
        self.workspace, self.workers, self._listener = workspace, workers, listener
        self.outcomes: Counter[str] = Counter()
        self.bar = RunBar()
        self._done: set[str] = set()
        self._failed: set[str] = set()
        self._errors: dict[str, Exception] = {}
        self._results = result_storage(workspace)

    def build(self, steps: Iterable[Step]) -> None:
        waiting = list(
            {s.key: s for s in steps if s.key not in self._done and s.key not in self._failed}.values()
        )
        if not waiting:
            return
        self.build(needed for step in waiting for needed in step.inputs if not needed.evictable)
        waiting = self._buildable(waiting)
        outdated = [step for step in waiting if not step.is_current(self.workspace)]
        self.build(needed for step in outdated for needed in step.inputs)

        rebuilt = {step.key for step in outdated}
        current = [step for step in waiting if step.key not in rebuilt]
        # There are too many shards to show each as a cached task.
        self._done.update(step.key for step in current if step.size is not None)
        self._run([Job(self.workspace, [[step]], reuse=True) for step in current if step.size is None])
        outdated = self._buildable(outdated)
        require_space(self.workspace, sum(step.size or 0 for step in outdated))
        self._run(self._jobs(outdated))

        parts = {step.key: step.parts(self.workspace) for step in waiting if self.has_built(step)}
        self.build(part for own in parts.values() for part in own)
        self._failed.update(key for key, own in parts.items() if not all(map(self.has_built, own)))

    def has_built(self, step: Step) -> bool:
        return step.key in self._done and step.key not in self._failed

    def raise_failures(self) -> None:
        if not self._errors:
            return
        first = next(iter(self._errors.values()))
        if isinstance(first, InputError | EngineError) and len(set(map(str, self._errors.values()))) == 1:
            raise first
        lines = [f"{title}: {type(error).__name__}: {error}" for title, error in self._errors.items()]
        raise TasksFailed(
            "\n  ".join(
                ["These tasks failed. Finished work is kept, so running again retries only the rest.", *lines]
            )
        ) from first

    def _buildable(self, steps: Sequence[Step]) -> list[Step]:
        self._failed.update(
            step.key for step in steps if any(needed.key in self._failed for needed in step.inputs)
        )
        return [step for step in steps if step.key not in self._failed and step.key not in self._done]

    def _jobs(self, steps: Iterable[Step]) -> list[Job]:
        task_groups: dict[str, dict[str, list[Step]]] = defaultdict(lambda: defaultdict(list))
        for step in steps:
            task_groups[step.task_group][step.batch].append(step)
        groups = [list(batches.values()) for batches in task_groups.values()]
        if all(batches[0][0].needs == "light" for batches in groups) or not self.workers.elsewhere:
            return [Job(self.workspace, batches) for batches in groups]
        # So that no worker stays idle, groups are split, and the largest jobs start first.
        size = math.ceil(sum(map(len, groups)) / self.workers.count)
        jobs = (Job(self.workspace, part) for batches in groups for part in in_batches(batches, size))
        return sorted(jobs, key=lambda job: (job.needs == "all_gpus", -job.divisible))

    def _run(self, jobs: Sequence[Job]) -> None:
        workers, deaths = self.workers, Counter[str]()
        jobs = [job for job in jobs if job.steps[0].key not in self._done]
        # All workers share a job that is more than one worker's share of the work.
        whole = sum(job.divisible for job in jobs)
        while whole and jobs and jobs[0].divisible * workers.count > whole * (1 + 1e-9):
            self._run_as_team(jobs.pop(0))
            whole = sum(job.divisible for job in jobs)
        while jobs:
            results = [workers.submit(job.as_task(workers.config, self._results), job.needs) for job in jobs]
            stranded: list[Job] = []
            for job, result in zip(jobs, results, strict=True):
                try:
                    with self.bar.building(job.title, job.steps):
                        cost = result()
                except BrokenProcessPool:
                    stranded.append(job)
                except Exception as error:
                    self._fail(job, error)
                else:
                    self._finish(job, cost)
            # A dead worker breaks the whole pool. A running job caused it, so those are retried last.
            if not stranded:
                return
            suspects, jobs = stranded[: workers.count], stranded[workers.count :]
            workers.restart()
            for job in suspects:
                deaths[job.title] += 1
                if deaths[job.title] > workers.config.retries:
                    self._fail(
                        job, BrokenProcessPool("its worker process died, perhaps because memory ran out")
                    )
                else:
                    jobs.append(job)

    def _run_as_team(self, job: Job) -> None:
        config = self.workers.config
        for attempt in range(config.retries + 1):
            try:
                with self.bar.building(job.title, job.steps):
                    cost = self.workers.run_as_team(partial(job.as_task, config, self._results))
            except Exception as error:
                if attempt == config.retries or not worth_retrying(error):
                    self._fail(job, error)
                    return
                time.sleep(config.retry_seconds * 2**attempt)
            else:
                self._finish(job, cost)
                return

    def _finish(self, job: Job, cost: dict[str, Any]) -> None:
        state = "cached" if job.reuse else "built"
        self._done.update(step.key for step in job.steps)
        self.outcomes[state] += len(job.steps)
        logger.info("%s: %s", job.title, state if job.reuse else f"built in {cost['seconds']:.1f} s")
        self._report(job, state=state, **({} if job.reuse else cost))

    def _fail(self, job: Job, error: Exception) -> None:
        self._errors[job.title] = error
        self._failed.update(step.key for step in job.steps)
        logger.info("%s: failed", job.title)
        self._report(job, state="failed", error=str(error))

    def _report(self, job: Job, **columns: Any) -> None:
        self._listener({"stage": job.steps[0].stage, "task": job.title, **columns})
