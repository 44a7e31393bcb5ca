"""Estimate how long LoRA training will take."""

import logging
from collections.abc import Sequence

from prefect import task

from router_core.backbone.model import shared_backbone
from router_core.experts.training import seconds_per_step
from storage.workspace import Workspace
from tasks.engine.devices import use_own_device
from tasks.engine.workers import Workers
from tasks.stages.experts.systems import TrainedAdapter

logger = logging.getLogger(__name__)


def announce_training(adapters: Sequence[TrainedAdapter], workspace: Workspace, workers: Workers) -> None:
    """Log the estimated training time, from a few timed steps for each number of adapted blocks."""
    if not adapters:
        return

    @task(task_run_name="estimate the training time", persist_result=False, retries=workers.config.retries)
    def estimate() -> float:
        use_own_device()
        backbone, samples = shared_backbone(adapters[0].backbone), adapters[0].samples.load(workspace)
        train = [sample for sample in samples if sample.split == "train"]
        depths = {adapter.first_block for adapter in adapters}
        pace = {depth: seconds_per_step(backbone, train, adapters[0].settings, depth) for depth in depths}
        return sum(adapter.steps * pace[adapter.first_block] for adapter in adapters) / 60

    minutes = workers.submit(estimate, "gpu")()
    time = f"{minutes / 60:.1f} h" if minutes > 90 else f"{max(1, round(minutes))} min"
    time += " on one device" if workers.elsewhere else ""
    steps = sum(adapter.steps for adapter in adapters)
    what = f"{len(adapters)} adapters" if len(adapters) > 1 else f"the adapter {adapters[0].name!r}"
    logger.info("Training %s, %d steps in all. Estimated time: %s.", what, steps, time)
