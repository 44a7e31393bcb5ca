"""Find settings with which a run fits a GPU, and check a run against the GPU that it will get."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from flows.config import StudyConfig
from flows.planning.memory import ANSWERS, ENCODER, FUNNEL, SERVING, STATES, TRAINING, MemoryEstimate
from router_core.backbone.resolve import choose_device
from router_core.errors import InputError
from router_core.serving.config import ServerOptions

logger = logging.getLogger(__name__)

Changes = dict[str, Any]  # by dotted key

USABLE = 0.9  # of a GPU's memory. CUDA itself and the gaps between tensors take the rest
_SURE = 0.75  # of the estimate above the weights, which may be a quarter too high
_FEWEST_TOKENS = 128
_SAME_RESULTS = {
    "backbone.batch_tokens",
    "experts.gradient_checkpointing",
    "experts.generation_batch_size",
    "encoder.batch_size",
}


@dataclass(frozen=True)
class Proposal:
    changes: Changes
    config: StudyConfig
    """With the changes."""
    requests: int
    """The most requests that `serve` can hold at once. 0 if not even one fits."""

    @property
    def flags(self) -> list[str]:
        return [f"--set {key}={str(value).lower()}" for key, value in self.changes.items()]

    @property
    def changes_results(self) -> bool:
        return not self.changes.keys() <= _SAME_RESULTS

    @property
    def advice(self) -> str:
        if not self.changes:
            return "The run fits with these settings."
        lossy = [key for key in self.changes if key not in _SAME_RESULTS]
        effect = f"The results change with {', '.join(lossy)}." if lossy else "These change no result."
        return f"To fit, pass {' '.join(self.flags)}. {effect}"


NOTHING_FITS = "No settings make it fit. Use a smaller model, or a GPU with more memory."


def propose(estimate: MemoryEstimate, config: StudyConfig, memory: float) -> Proposal | None:
    """Smaller batches come first, then a lower precision, and shorter rows last. `memory` is in bytes."""
    room = USABLE * memory
    for start in _compromises(estimate, config, room):
        if (batches := _batch_sizes(estimate, changed(config, start), room)) is not None:
            fitted = changed(config, start | batches)
            counts = _halves(ServerOptions.max_requests) if SERVING in estimate.stages(fitted) else ()
            requests = next((n for n in counts if estimate.peak(SERVING, fitted, n) <= room), 0)
            return Proposal(start | batches, fitted, requests)
    return None


def gpu_memory(config: StudyConfig) -> int | None:
    """The bytes of the smallest local CUDA device that the backbone may run on. None if it runs elsewhere."""
    if config.compute.ray_address or (device := choose_device(config.backbone.device)).type != "cuda":
        return None
    several = device.index is None and (config.compute.workers or 1) > 1
    devices = range(torch.cuda.device_count()) if several else [device.index or 0]
    return min(torch.cuda.get_device_properties(index).total_memory for index in devices)


def check_memory(estimate: MemoryEstimate, config: StudyConfig, memory: int, may_stop: bool) -> None:
    """Stop only a run that cannot work. A stage that runs out of memory halves its batches by itself."""
    if obstacle := estimate.obstacle(config):
        logger.warning("%s", obstacle)
        return
    peaks = {stage: estimate.peak(stage, config) for stage in estimate.stages(config) if stage != SERVING}
    if config.encoder.device == "cpu":
        peaks.pop(ENCODER, None)
    if max(peaks.values(), default=0) <= USABLE * memory:
        return
    proposal = propose(estimate, config, memory)
    advice, has = proposal.advice if proposal else NOTHING_FITS, f"the GPU has {memory / 1e9:.3g} GB"
    for stage in peaks if may_stop else ():
        weights, rest = estimate.least(stage, config)
        if weights + _SURE * rest > memory:
            raise InputError(
                f"The stage {stage!r} needs about {(weights + rest) / 1e9:.3g} GB even for one row at a "
                f"time, and {has}. {advice}"
            )
    stage = max(peaks, key=peaks.__getitem__)
    warning = f"The stage {stage!r} needs about {peaks[stage] / 1e9:.3g} GB, and {has}, so it may run out."
    logger.warning(
        "%s %s", warning, "It then halves its batches." if proposal and not proposal.changes else advice
    )


def changed(config: StudyConfig, changes: Mapping[str, Any]) -> StudyConfig:
    for key, value in changes.items():
        section, name = key.split(".")
        config = config.model_copy(
            update={section: getattr(config, section).model_copy(update={name: value})}
        )
    return config


def _compromises(estimate: MemoryEstimate, config: StudyConfig, room: float) -> Iterator[Changes]:
    """Changes to the results, each on top of those before."""
    changes: Changes = {}
    yield changes
    if config.backbone.dtype == "float32":
        yield (changes := changes | {"backbone.dtype": "bfloat16"})
    if not estimate.backbone(config).quantized:
        yield (changes := changes | {"backbone.quantization": "nf4"})
    if estimate.backbone(changed(config, changes)).weights > room:
        return
    rows, backbone = estimate.sequences(config), config.backbone
    limits = {
        "backbone.max_tokens": max(map(len, rows.prompts)),
        "backbone.max_answer_tokens": min(rows.answer, backbone.max_answer_tokens),
    }
    while limits[key := max(limits, key=limits.__getitem__)] > _FEWEST_TOKENS:
        limits[key] = 1 << (limits[key] - 1).bit_length() - 1  # the next lower power of two
        yield (changes := changes | {key: limits[key], "backbone.max_cut_rows": 1})


def _batch_sizes(estimate: MemoryEstimate, config: StudyConfig, room: float) -> Changes | None:
    """The first choice for each group of stages with which it fits. None if one has no such choice."""
    backbone, experts, present = config.backbone, config.experts, estimate.stages(config)

    def sizes(key: str, given: int, least: int = 1) -> list[Changes]:
        return [{key: size} if size != given else {} for size in _halves(given, least)]

    tokens = sizes("backbone.batch_tokens", backbone.batch_tokens, _FEWEST_TOKENS)
    if not experts.starts_with_checkpointing(backbone):  # it costs a second forward pass, so it comes last
        tokens += [own | {"experts.gradient_checkpointing": True} for own in tokens]
    groups = {
        (STATES, *TRAINING): tokens,
        (ANSWERS,): sizes("experts.generation_batch_size", experts.generation_batch_size),
        (ENCODER,): [*sizes("encoder.batch_size", config.encoder.batch_size), {"encoder.device": "cpu"}],
    }
    if FUNNEL in present and estimate.backbone(config).weights + estimate.least(FUNNEL, config)[1] > room:
        return None  # it has no setting for its micro-batches, and halves them by itself
    changes: Changes = {}
    for stages, choices in groups.items():
        own = [stage for stage in stages if stage in present]
        fitting = (c for c in choices if all(estimate.peak(s, changed(config, c)) <= room for s in own))
        if (choice := next(fitting, None)) is None:
            return None
        changes |= choice
    return changes


def _halves(size: int, least: int = 1) -> Iterator[int]:
    yield size
    while (size := size // 2) >= least:
        yield size
