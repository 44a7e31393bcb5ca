"""Estimate the peak memory of each stage of a run. No weights are loaded."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from transformers.utils import cached_file

from flows.config import StudyConfig, Until
from flows.planning.lengths import Sequences
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import hub_revision
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.footprint import stages
from router_core.footprint.sizes import ModelSizes
from router_core.pooling.config import EncoderConfig
from router_core.serving.config import ServerOptions

STATES, ENCODER, FUNNEL, ANSWERS, SERVING = "hidden states", "encoder", "funnel", "answers", "serving"
TRAINING = TRUNK, BRANCHES, ADAPTERS = "trunk", "branches", "adapters"
_CACHE_MB = 1024  # the default of `serve`


@dataclass
class MemoryEstimate:
    """Its methods take the run's resolved config, or one that differs from it in batch sizes and the like."""

    until: Until | None
    rows: Sequence[StudySample] | None
    """None if the data is unavailable."""
    first_block: int
    """The lowest block above a routing layer."""
    k: int
    encodes: bool
    on_cpu: bool
    _sequences: dict[tuple[int, int], Sequences] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sizes = cache(ModelSizes.of)

    def backbone(self, config: StudyConfig) -> ModelSizes:
        sizing = config.backbone.model_dump(include={"model", "revision", "dtype", "quantization"})
        return self._sizes(BackboneConfig(**sizing), self.on_cpu)

    def obstacle(self, config: StudyConfig) -> str | None:
        """Why there is no estimate, if there is none. That must not stop a run."""
        try:
            self.backbone(config)
            self._encoder(config.encoder)
        except Exception as error:  # any model's modules are read here
            return f"Memory cannot be estimated for these models ({error!r})."
        return None

    def stages(self, config: StudyConfig) -> list[str]:
        experts, whole = config.experts, self.until is None
        shared = experts.recipe == "shared"
        runs = {
            TRUNK: shared,
            STATES: config.representations != ["encoder"] or config.funnel.recipe == "encoder_free",
            ENCODER: self._encoder(config.encoder) is not None,
            FUNNEL: "funnel" in config.representations,
            BRANCHES: whole and shared,
            ADAPTERS: whole and not shared,
            ANSWERS: whole and experts.engine == "transformers",
            SERVING: whole,
        }
        return [stage for stage, own in runs.items() if own]

    def notes(self, config: StudyConfig) -> list[str]:
        """What the estimate leaves out or assumes."""
        notes = {
            "Without the data, memory is estimated for rows that fill the token limits.": self.rows is None,
            f"The memory of {config.backbone.model}'s blocks without attention is a rough guess.": (
                not self.backbone(config).is_known
            ),
            f"The memory of the encoder {config.encoder.model} is not estimated.": (
                self.encodes and ENCODER not in self.stages(config)
            ),
            "vLLM takes a fixed share of the GPU, so its memory is not estimated.": (
                self.until is None and config.experts.engine == "vllm"
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def sequences(self, config: StudyConfig) -> Sequences:
        limits = config.backbone.max_tokens, config.backbone.max_answer_tokens
        if limits not in self._sequences:
            if self.rows is None:
                self._sequences[limits] = Sequences.at_limits(*limits)
            else:
                prompter = Prompter(config.backbone, self.backbone(config).architecture)
                trains = self.until is None or config.experts.recipe == "shared"
                self._sequences[limits] = Sequences.of(prompter, self.rows, trains)
        return self._sequences[limits]

    def peak(self, stage: str, config: StudyConfig, requests: int = ServerOptions.max_requests) -> int:
        """In bytes. The backbone stays loaded while the encoder and the Funnel run, so it always counts."""
        return self.backbone(config).weights + self._added(stage, config, self.sequences(config), requests)

    def least(self, stage: str, config: StudyConfig) -> tuple[int, int]:
        """The weights that the stage itself needs, and the rest for a median row after all fallbacks."""
        if stage == ENCODER and (encoder := self._encoder(config.encoder)):
            return encoder.weights - encoder.head, 0
        given = config.experts.gradient_checkpointing
        experts = config.experts.model_copy(update={"gradient_checkpointing": given is not False})
        config = config.model_copy(update={"experts": experts})
        rest = self._added(stage, config, self.sequences(config).median(), requests=1)
        model = self.backbone(config)
        return 0 if stage == FUNNEL else model.weights, rest if model.is_known else 0

    def _added(self, stage: str, config: StudyConfig, rows: Sequences, requests: int) -> int:
        model, backbone, experts = self.backbone(config), config.backbone, config.experts
        shared, answer = experts.recipe == "shared", min(rows.answer, backbone.max_tokens)
        own_block = 0 if "all_layers" in experts.regimes else self.first_block
        if stage == STATES:
            attention = "attention" in config.representations
            rank = experts.rank * shared
            return stages.hidden_states(model, rows.prompts, backbone.batch_tokens, rank, attention)
        if stage == ENCODER:
            encoder = self._encoder(config.encoder)
            if encoder is None or (config.encoder.device == "cpu" and not self.on_cpu):
                return 0
            limit = _encoder_limit(config.encoder) or encoder.architecture.context
            return stages.encoder(
                encoder, config.encoder.batch_size, min(max(rows.pooled, rows.answer), limit)
            )
        if stage == FUNNEL:
            return stages.funnel(model.architecture.width, config.funnel, rows.pooled, answer)
        if stage == ANSWERS:
            size = experts.generation_batch_size
            return stages.answers(model, rows.asked, size, backbone.max_answer_tokens, experts.rank)
        if stage == SERVING:
            return stages.serving(
                model,
                list(islice(cycle(rows.prompts), requests)),
                backbone.max_answer_tokens,
                backbone.batch_tokens,
                rank=experts.rank,
                experts=self.k,
                first_block=own_block,
                has_trunk=shared,
                head_rows=config.routing.head_rows,
                cache_mb=_CACHE_MB,
            )
        has_whole = "single_adapter" in experts.baselines or "all_layers" in (experts.baseline_regimes or ())
        return stages.training(
            model,
            rows.batches(experts.batch_size),
            experts.lora(steps=1),
            backbone.batch_tokens,
            experts.starts_with_checkpointing(backbone),
            0 if stage == TRUNK or (stage == ADAPTERS and has_whole) else own_block,
            on_trunk=stage == BRANCHES,
        )

    def _encoder(self, config: EncoderConfig) -> ModelSizes | None:
        """None also for a sentence-transformers model that is not one transformers model."""
        if self.encodes:
            with suppress(InputError):
                sizing = config.model_dump(include={"model", "revision", "dtype"})
                return self._sizes(BackboneConfig(**sizing), self.on_cpu)
        return None


def _encoder_limit(config: EncoderConfig) -> int | None:
    """sentence-transformers cuts texts at this many tokens."""
    with suppress(OSError, ValueError):
        if path := cached_file(config.model, "sentence_bert_config.json", revision=hub_revision(config)):
            return json.loads(Path(path).read_bytes()).get("max_seq_length")
    return None
