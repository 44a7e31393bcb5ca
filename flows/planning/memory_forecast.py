"""What `plan` says about memory: each stage's peak, and the settings that fit a GPU."""

from dataclasses import dataclass, replace
from typing import Any

from flows.config import StudyConfig
from flows.planning.fitting import NOTHING_FITS, USABLE, changed, gpu_memory, propose
from flows.planning.memory import SERVING, MemoryEstimate
from flows.planning.plan import Plan, needs_encoder
from router_core.backbone.resolve import choose_device, resolve_model
from router_core.errors import Unavailable
from router_core.serving.config import ServerOptions


@dataclass(frozen=True)
class MemoryForecast:
    stages: list[dict[str, Any]]
    """Empty if the model is unavailable."""
    notes: list[str]
    gpu_gb: float | None = None
    """The memory to fit into: the given one, or that of this machine's GPU."""
    fits: bool | None = None
    """Whether the run fits as it is."""
    flags: list[str] | None = None
    """What makes it fit. None if nothing does, or if there is no GPU to fit."""
    max_requests: int | None = None
    """The most requests that `serve` can then hold at once."""


def memory_forecast(plan: Plan, given: StudyConfig, resolved: bool, gpu_gb: float | None) -> MemoryForecast:
    """`given` is the config as the user wrote it. If not `resolved`, some input is unavailable."""
    try:
        config = plan.config.model_copy(update={"backbone": resolve_model(plan.config.backbone)})
    except Unavailable:
        return MemoryForecast([], ["Memory cannot be estimated without the model's config."], gpu_gb)
    estimate = estimate_of(plan, with_rows=resolved)
    if estimate.encodes and not resolved:
        try:
            config = config.model_copy(update={"encoder": resolve_model(config.encoder)})
        except Unavailable:
            config = changed(config, {"encoder.dtype": config.backbone.dtype})
    if gpu_gb:  # `auto` was resolved for this machine, which may have no GPU
        estimate = replace(estimate, on_cpu=False)
        automatic = [name for name in ("backbone", "encoder") if getattr(given, name).dtype == "auto"]
        config = changed(config, {f"{name}.dtype": "bfloat16" for name in automatic})

    if obstacle := estimate.obstacle(config):
        return MemoryForecast([], [obstacle], gpu_gb)
    memory = gpu_gb * 1e9 if gpu_gb else gpu_memory(config)
    stages = [{"stage": s, "peak GB": _gb(estimate.peak(s, config))} for s in estimate.stages(config)]
    weights, place = estimate.backbone(config).weights, "CPU" if estimate.on_cpu else "GPU"
    notes = [
        f"Each peak is an estimate for a {place} in {config.backbone.dtype}, and includes "
        f"{_gb(weights)} GB of weights.",
        *estimate.notes(config),
    ]
    if memory is None:
        return MemoryForecast(stages, notes)
    notes.append(f"Of the GPU's {_gb(memory):g} GB, tensors can use about {_gb(USABLE * memory):g}.")
    if (proposal := propose(estimate, config, memory)) is None:
        return MemoryForecast(stages, [*notes, NOTHING_FITS], _gb(memory), fits=False)

    notes.append(proposal.advice)
    serves = SERVING in estimate.stages(config)
    fewer = serves and proposal.requests < ServerOptions.max_requests
    if fewer and proposal.requests:
        notes.append(f"Pass --max-requests {proposal.requests} to `serve`.")
    elif fewer:
        notes.append("`serve` does not fit with its default engine and cache. Try a lower --cache-mb.")
    for row in stages if proposal.changes or fewer else ():
        row["as proposed"] = _gb(estimate.peak(str(row["stage"]), proposal.config, proposal.requests or 1))
    requests = proposal.requests if serves else None
    return MemoryForecast(stages, notes, _gb(memory), not proposal.changes, proposal.flags, requests)


def estimate_of(plan: Plan, with_rows: bool = True) -> MemoryEstimate:
    config, rows = plan.config, plan.samples.rows if with_rows else None
    encodes = needs_encoder(config) or (plan.categories is not None and not config.tagger.available)
    on_cpu = choose_device(config.backbone.device).type == "cpu"
    return MemoryEstimate(plan.until, rows, min(plan.layers) + 1, max(plan.ks), encodes, on_cpu)


def _gb(size: float) -> float:
    return round(size / 1e9, 2)
