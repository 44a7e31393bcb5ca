"""What `plan` says about memory: each stage's estimated peak, and the settings that fit a GPU."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from flows.config import StudyConfig
from flows.planning.plan import Plan, needs_encoder
from router_core import footprint
from router_core.backbone.config import BackboneConfig
from router_core.backbone.gpus import gpu_memory, gpus_needed, gpus_taken
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import choose_device, hub_revision, resolve_model
from router_core.errors import InputError, Unavailable
from router_core.experts.examples import Example, to_examples
from router_core.footprint import ModelSizes
from router_core.pooling.config import EncoderConfig
from router_core.serving.config import ServerOptions

Changes = dict[str, Any]  # by dotted key

STATES, ENCODER, FUNNEL, ANSWERS, SERVING = "hidden states", "encoder", "funnel", "answers", "serving"
TRAINING = TRUNK, BRANCHES, ADAPTERS = "trunk", "branches", "adapters"

_USABLE = 0.9  # of a GPU's memory. CUDA itself and the gaps between tensors take the rest
_CACHE_MB = 1024  # the default of `serve`
_SAMPLED_ROWS, _LONGEST_ROWS = 256, 8  # rows are in a seeded random order, so the first are a fair sample
_FEWEST_TOKENS = 128
_NOTHING_FITS = (
    "No batch size or precision makes it fit. Use a smaller model, more or larger GPUs, or a lower "
    "backbone.max_tokens."
)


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
    gpus: int | None = None
    """How many such GPUs the model takes as it is, if there are that many."""


def memory_forecast(plan: Plan, given: StudyConfig, resolved: bool, gpu_gb: float | None) -> MemoryForecast:
    """`given` is the config as the user wrote it. If not `resolved`, some input is unavailable."""
    try:
        config = plan.config.changed({"backbone": resolve_model(plan.config.backbone)})
    except Unavailable:
        return MemoryForecast([], ["Memory cannot be estimated without the model's config."], gpu_gb)
    if gpu_gb:  # `auto` was resolved for this machine, which may have no GPU
        automatic = [name for name in ("backbone", "encoder") if getattr(given, name).dtype == "auto"]
        config = config.changed({f"{name}.dtype": "bfloat16" for name in automatic})
    on_cpu = not gpu_gb and choose_device(config.backbone.device).type == "cpu"
    split = 1 if gpu_gb or config.compute.ray_address else gpus_taken(config.backbone)
    estimate = _Estimate(plan, config, resolved, on_cpu, split)
    stages = [{"stage": stage, "peak GB": _gb(estimate.peak(stage, {}))} for stage in estimate.stages]
    notes = estimate.notes()
    if (memory := gpu_gb * 1e9 if gpu_gb else _gpu_memory(config)) is None:
        return MemoryForecast(stages, notes)

    room = _USABLE * memory
    notes.append(f"Of the GPU's {_gb(memory):g} GB, tensors can use about {_gb(room):g}.")
    if (gpus := gpus_needed(estimate.model.weights, memory)) > 1:
        notes.append(
            f"Each worker splits the model over {gpus} such GPUs, where there are that many. "
            f"The peaks and the advice here are for {'one' if split == 1 else f'each of {split}'}."
        )
    for lossy in _compromises(estimate):
        if (batches := _batch_sizes(estimate, lossy, room)) is not None:
            break
    else:
        return MemoryForecast(stages, [*notes, _NOTHING_FITS], _gb(memory), fits=False, gpus=gpus)
    changes = lossy | batches
    flags = [f"--set {key}={str(value).lower()}" for key, value in changes.items()]
    effect = f"The results change with {', '.join(lossy)}." if lossy else "These change no result."
    notes.append(
        f"To fit, pass {' '.join(flags)}. {effect}" if flags else "The run fits with these settings."
    )

    requests = None
    if SERVING in estimate.stages:
        counts = _halves(ServerOptions.max_requests)
        requests = next((count for count in counts if estimate.peak(SERVING, changes, count) <= room), 0)
    fewer = requests is not None and requests < ServerOptions.max_requests
    if requests == 0:
        notes.append("`serve` does not fit with its default engine and cache. Try a lower --cache-mb.")
    elif fewer:
        notes.append(f"Pass --max-requests {requests} to `serve`.")
    if changes or fewer:
        for row, stage in zip(stages, estimate.stages, strict=True):
            row["as proposed"] = _gb(estimate.peak(stage, changes, requests or 1))
    return MemoryForecast(stages, notes, _gb(memory), not changes, flags, requests, gpus)


@dataclass(frozen=True)
class _Rows:
    """A sample of the run's rows, as tokens."""

    prompts: list[list[int]]
    examples: list[Example]
    """Empty if nothing is trained."""
    pooled: int
    """The most pooled tokens of a question."""
    answer: int
    """The most tokens of an answer."""


class _Estimate:
    """Applies the formula to one run, and to that run with some settings changed."""

    def __init__(self, plan: Plan, config: StudyConfig, has_rows: bool, on_cpu: bool, gpus: int) -> None:
        self.config, self._plan, self._has_rows, self._on_cpu = config, plan, has_rows, on_cpu
        self._gpus = gpus
        self._sizes = cache(ModelSizes.of)
        self.model = self._sizes(config.backbone, on_cpu)
        self._encodes = needs_encoder(config) or (plan.categories is not None and not config.tagger.available)
        self._encoder = _encoder_sizes(config.encoder, on_cpu) if self._encodes else None
        whole, has_trunk = plan.until is None, config.has_trunk
        runs = {
            TRUNK: has_trunk,
            STATES: config.representations != ["encoder"] or config.funnel.recipe == "encoder_free",
            ENCODER: self._encoder is not None,
            FUNNEL: "funnel" in config.representations,
            BRANCHES: whole and has_trunk,
            ADAPTERS: whole and not has_trunk,
            ANSWERS: whole and config.experts.engine == "transformers",
            SERVING: whole,
        }
        self.stages = [stage for stage, own in runs.items() if own]

    def notes(self) -> list[str]:
        """What the estimate assumes or leaves out."""
        backbone, place = self.config.backbone, "CPU" if self._on_cpu else "GPU"
        notes = [
            f"Each peak is a rough estimate for a {place} in {backbone.dtype}, and includes "
            f"{_gb(self.model.weights / self._gpus)} GB of weights."
        ]
        if not self._has_rows:
            notes.append("Without the data, memory is estimated for rows that fill the token limits.")
        if self.model.recurrent:
            notes.append(f"The memory of {backbone.model}'s blocks without attention is a guess.")
        if self._encodes and self._encoder is None:
            notes.append(f"The memory of the encoder {self.config.encoder.model} is not estimated.")
        if self._plan.until is None and self.config.experts.engine == "vllm":
            notes.append("vLLM takes a fixed share of the GPU, so its memory is not estimated.")
        return notes

    def peak(self, stage: str, changes: Changes, requests: int = ServerOptions.max_requests) -> int:
        """In bytes. The backbone stays loaded while the encoder and the Funnel run, so it always counts."""
        config = self.config.changed(changes)
        precision = config.backbone.model_dump(include={"dtype", "quantization"})
        model = self._sizes(self.config.backbone.model_copy(update=precision), self._on_cpu)
        return model.weights // self._gpus + self._above_weights(stage, config, model, requests)

    def _above_weights(self, stage: str, config: StudyConfig, model: ModelSizes, requests: int) -> int:
        backbone, experts, rows = config.backbone, config.experts, self._rows
        limits = backbone.answer_limit, backbone.batch_tokens
        first_block = 0 if "all_layers" in experts.regimes else min(self._plan.layers) + 1
        if stage == STATES:
            rank, attention = experts.rank * (TRUNK in self.stages), "attention" in config.representations
            return footprint.hidden_states(model, rows.prompts, backbone.batch_tokens, rank, attention)
        if stage == ENCODER:
            if self._encoder is None or (config.encoder.device == "cpu" and not self._on_cpu):
                return 0
            sizes, limit = self._encoder
            return footprint.encoder(
                sizes, config.encoder.batch_size, min(limit, max(rows.pooled, rows.answer))
            )
        if stage == FUNNEL:
            return footprint.funnel(model.architecture.width, config.funnel, rows.pooled)
        if stage == ANSWERS:
            return model.decoding_copy + footprint.answers(
                model, rows.prompts, *limits, experts.rank, experts.generation_batch_size
            )
        if stage == SERVING:
            return model.decoding_copy + footprint.serving(
                model,
                list(islice(cycle(rows.prompts), requests)),
                *limits,
                rank=experts.rank,
                experts=max(self._plan.ks),
                first_block=first_block,
                head_rows=config.routing.head_rows,
                cache_mb=_CACHE_MB,
            )
        has_whole = "single_adapter" in experts.baselines or "all_layers" in (experts.baseline_regimes or ())
        if stage == TRUNK or (stage == ADAPTERS and has_whole):
            first_block = 0
        settings, checkpointing = experts.lora(steps=1), experts.starts_with_checkpointing(backbone)
        return footprint.training(
            model, rows.examples, settings, backbone.batch_tokens, checkpointing, first_block
        )

    @cached_property
    def _rows(self) -> _Rows:
        backbone = self.config.backbone
        max_tokens, max_answer_tokens = backbone.prompt_limit, backbone.answer_limit
        if not self._has_rows:  # these fill both limits, and share no prefix
            prompts = [[row] * max_tokens for row in range(_SAMPLED_ROWS)]
            learned = list(range(max_tokens, max_tokens + max_answer_tokens))
            examples = [Example(ids + learned, learned) for ids in prompts]
            return _Rows(prompts, examples, max_tokens, max_answer_tokens)
        prompter = Prompter(backbone, self.model.architecture)
        rows = self._plan.samples.rows
        rest = sorted(rows[_SAMPLED_ROWS:], key=lambda row: sum(len(turn["content"]) for turn in row.turns))
        sample = [*rows[:_SAMPLED_ROWS], *rest[-_LONGEST_ROWS:]]
        questions = [prompter.question(row) for row in sample]
        return _Rows(
            [question.ids for question in questions],
            to_examples(prompter, sample) if set(TRAINING) & set(self.stages) else [],
            max(len(question.ids[question.span]) for question in questions),
            min(max_answer_tokens, max(len(prompter.encode_text(row.answer)) for row in sample)),
        )


def _compromises(estimate: _Estimate) -> Iterator[Changes]:
    """Changes to the results, each on top of those before: none, then a lower and lower precision."""
    backbone, changes = estimate.config.backbone, Changes()
    yield changes
    if backbone.dtype == "float32":
        yield (changes := changes | {"backbone.dtype": "bfloat16"})
    if backbone.quantization == "none" and not estimate.model.architecture.quantized_with:
        yield changes | {"backbone.quantization": "nf4"}


def _batch_sizes(estimate: _Estimate, lossy: Changes, room: float) -> Changes | None:
    """The first choice with which each group of stages fits. None if a group has no such choice.

    The Funnel has no such setting, and halves its passes by itself.
    """
    config = estimate.config.changed(lossy)

    def sizes(key: str, given: int, least: int = 1) -> list[Changes]:
        return [{key: size} if size != given else {} for size in _halves(given, least)]

    tokens = sizes("backbone.batch_tokens", config.backbone.batch_tokens, _FEWEST_TOKENS)
    if not config.experts.starts_with_checkpointing(config.backbone):  # it costs time, so it comes last
        tokens += [own | {"experts.gradient_checkpointing": True} for own in tokens]
    groups = {
        (STATES, *TRAINING): tokens,
        (ANSWERS,): sizes("experts.generation_batch_size", config.experts.generation_batch_size),
        (ENCODER,): [*sizes("encoder.batch_size", config.encoder.batch_size), {"encoder.device": "cpu"}],
    }
    changes: Changes = {}
    for group, choices in groups.items():
        stages = [stage for stage in group if stage in estimate.stages]
        for choice in choices:
            if all(estimate.peak(stage, lossy | changes | choice) <= room for stage in stages):
                changes |= choice
                break
        else:
            return None
    return changes


def _encoder_sizes(config: EncoderConfig, on_cpu: bool) -> tuple[ModelSizes, int] | None:
    """Also the most tokens that it reads. None if it is unavailable, or not one transformers model."""
    try:
        config = resolve_model(config)
        sizes = ModelSizes.of(
            BackboneConfig(**config.model_dump(include={"model", "revision", "dtype"})), on_cpu
        )
    except InputError:
        return None
    limit = None
    with suppress(OSError, ValueError):
        if path := cached_file(config.model, "sentence_bert_config.json", revision=hub_revision(config)):
            limit = json.loads(Path(path).read_bytes()).get("max_seq_length")
    return sizes, limit or sizes.architecture.context


def _gpu_memory(config: StudyConfig) -> int | None:
    """The bytes of the smallest local CUDA device that the backbone may run on. None if it runs elsewhere."""
    if config.compute.ray_address or (device := choose_device(config.backbone.device)).type != "cuda":
        return None
    return min(gpu_memory()) if device.index is None else gpu_memory()[device.index]


def _halves(size: int, least: int = 1) -> Iterator[int]:
    yield size
    while (size := size // 2) >= least:
        yield size


def _gb(size: float) -> float:
    return round(size / 1e9, 2)
