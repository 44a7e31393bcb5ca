"""Run a few real training steps, to tell how long training will take and how much memory it needs."""

import logging
from collections.abc import Sequence

import torch
from prefect import task

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.errors import InputError
from router_core.experts.config import LoraSettings
from router_core.experts.training import seconds_per_step
from router_core.memory import is_out_of_memory
from storage.workspace import Workspace
from tasks.engine.devices import use_own_device
from tasks.engine.monitoring import measured
from tasks.engine.workers import Workers
from tasks.stages.experts.systems import TrainedAdapter

logger = logging.getLogger(__name__)


def announce_training(
    adapters: Sequence[TrainedAdapter], workspace: Workspace, workers: Workers, has_router: bool = False
) -> None:
    """Log the estimated time and the measured memory. Raises `InputError` if not even one example fits.

    With `has_router`, the run builds on a bundle, which decides the model and the limit on prompts.
    """
    if not adapters:
        return

    @task(task_run_name="measure a few training steps", persist_result=False, retries=workers.config.retries)
    def probe() -> tuple[float, str]:
        use_own_device()
        return _probe(adapters, workspace, has_router)

    minutes, memory = workers.submit(probe, "gpu")()
    time = f"{minutes / 60:.1f} h" if minutes > 90 else f"{max(1, round(minutes))} min"
    time += " on one device" if workers.elsewhere else ""
    steps = sum(adapter.steps for adapter in adapters)
    what = f"{len(adapters)} adapters" if len(adapters) > 1 else f"the adapter {adapters[0].name!r}"
    logger.info("Training %s, %d steps in all. Estimated time: %s.", what, steps, time)
    logger.info("Peak memory in a few trial steps: %s.", memory)


def _probe(adapters: Sequence[TrainedAdapter], workspace: Workspace, has_router: bool) -> tuple[float, str]:
    """The minutes of all adapters and the peak memory, from a few steps for each number of adapted blocks."""
    config, settings = adapters[0].backbone, adapters[0].settings
    train = [sample for sample in adapters[0].samples.load(workspace) if sample.split == "train"]
    backbone = None
    try:
        backbone = shared_backbone(config)
        with measured() as cost:
            depths = {adapter.first_block for adapter in adapters}
            pace = {depth: seconds_per_step(backbone, train, settings, depth) for depth in depths}
    except RuntimeError as error:  # a step has split its batch by now, down to single examples
        if not is_out_of_memory(error):
            raise
        raise InputError(_does_not_fit(config, settings, backbone is not None, has_router)) from None

    minutes = sum(adapter.steps * pace[adapter.first_block] for adapter in adapters) / 60
    if (device := backbone.model.device).type != "cuda":
        return minutes, f"{cost['peak_memory_mb'] / 1e3:.1f} GB in this process"
    total = torch.cuda.get_device_properties(device).total_memory
    return (
        minutes,
        f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB of the GPU's {total / 1e9:.1f} GB",
    )


def _does_not_fit(config: BackboneConfig, settings: LoraSettings, loaded: bool, has_router: bool) -> str:
    """It names only the remedies that are left, those that change the results least first."""
    remedies = []
    if loaded and settings.gradient_checkpointing is False:
        remedies.append("--set experts.gradient_checkpointing=true")
    if config.dtype == "float32":
        remedies.append("--set backbone.dtype=bfloat16")
    if config.quantization == "none" and not has_router:
        remedies.append("--set backbone.quantization=nf4")
    if loaded:
        prompts = "" if has_router else f"backbone.max_tokens (now {config.prompt_limit}) or "
        remedies.append(f"a lower {prompts}backbone.max_answer_tokens (now {config.answer_limit})")
    remedies.append("a new bundle on a smaller model" if has_router else "a smaller model")
    what = f"train {config.model!r} on even one example at a time" if loaded else f"load {config.model!r}"
    return (
        f"There is not enough memory to {what}. If no other program is using the device, try: "
        f"{'; '.join(remedies)}."
    )
