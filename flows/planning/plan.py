"""Check a study against its data and its model, and settle its defaults, before any heavy work."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import torch

from flows.config import StudyConfig, Until
from router_core.backbone.architecture import Architecture, read_architecture
from router_core.backbone.config import ModelConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import resolve_model
from router_core.bundle.packing import check_destination
from router_core.data.sample import SPLITS, StudySample
from router_core.endpoint.config import EndpointConfig
from router_core.errors import InputError
from router_core.evaluation.judge import is_judged
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import PROJECTIONS, LoraSettings
from router_core.partition.config import DEFAULT_K, PartitionConfig
from router_core.partition.reduce import MIN_TRAIN_ROWS
from router_core.partition.selection import MIN_VALIDATION_ROWS
from router_core.vllm.process import find_vllm
from tasks.engine.workers import check_compute
from tasks.stages.data.omissions import Omissions
from tasks.stages.data.samples import Samples
from tasks.stages.evaluation.scores import OVERALL

logger = logging.getLogger(__name__)

Endpoint = TypeVar("Endpoint", bound=EndpointConfig)


@dataclass(frozen=True)
class Plan:
    """A study that can run. Its config leaves nothing to a default that depends on data or model.

    While the config says `auto`, `layers` or `ks` holds the candidates.
    """

    config: StudyConfig
    samples: Samples
    layers: list[int]
    ks: list[int]
    train_rows: int
    categories: list[str] | None
    """To tag with, if any row needs a topic."""
    judged: bool

    @property
    def seeds(self) -> list[int]:
        return self.config.seeds or [self.config.seed]

    @property
    def steps(self) -> int:
        return self.config.experts.steps or self.config.experts.default_steps(self.train_rows, min(self.ks))

    @property
    def lora(self) -> LoraSettings:
        """Of all adapters: a baseline with more steps would be handicapped by a lower rate."""
        return self.config.experts.lora(self.steps)

    def omissions(self, replies: bool) -> Omissions:
        return Omissions.of(self.samples, self.config.backbone, replies)

    def at_layer(self, *layers: int) -> Self:
        return replace(self, layers=[*layers], config=self.config.model_copy(update={"layers": [*layers]}))

    def at_k(self, *ks: int) -> Self:
        config, plan = self.config, replace(self, ks=[*ks])
        sections = {
            "partition": config.partition.model_copy(update={"k": plan.ks}),
            "experts": config.experts.model_copy(
                update={"steps": plan.steps, "learning_rate": plan.lora.learning_rate}
            ),
        }
        return replace(plan, config=config.model_copy(update=sections))


def plan_study(config: StudyConfig, until: Until | None) -> Plan:
    """Raises `InputError` for whatever would stop the study later and can be known now."""
    check_compute(config.compute)
    plan = settle(config, until)
    if uses_vllm(config, until) and not config.compute.ray_address:
        find_vllm(config.vllm)
    return plan


def uses_vllm(config: StudyConfig, until: Until | None) -> bool:
    answering = until is None and (config.experts.engine == "vllm" or config.judge.launched)
    return answering or (config.tagger.enabled and config.tagger.launched)


def settle(config: StudyConfig, until: Until | None) -> Plan:
    """The plan, whether or not this machine could run it."""
    samples = Samples.of(config.sources, config.seed)
    sizes = Counter(row.split for row in samples.rows)
    ks = config.partition.ks(sizes["train"])
    _check_data(config, samples.rows, max(ks), until)

    backbone = resolve_model(config.backbone)
    names = config.tagger.names()
    categories = names if config.tagger.enabled and any(row.topic is None for row in samples.rows) else None
    judged = (
        until is None
        and config.judge.available
        and any(is_judged(r) for r in samples.rows if r.split == "test")
    )
    encoded = config.needs_encoder or (categories and not config.tagger.available)
    encoder = resolve_model(config.encoder) if encoded else config.encoder
    architecture = read_architecture(backbone)
    layers = config.layers_of(architecture.depth)
    _check_model(config, architecture, max(layers), until)
    prompter = Prompter(backbone, architecture)
    for row in {tuple(turn["role"] for turn in row.history): row for row in samples.rows}.values():
        prompter.question(row)  # each shape of chat once: a template may reject some

    logger.info("%s: %s samples", config.name, ", ".join(f"{sizes[split]} {split}" for split in SPLITS))
    if config.partition.k is None and ks != [DEFAULT_K]:
        logger.info("K lowered to %d for %d training rows", ks[0], sizes["train"])
    devices = torch.cuda.device_count() if {backbone.device, encoder.device} <= {"auto", "cuda"} else 1
    settled = {
        "compute": config.compute.model_copy(update={"workers": config.compute.workers or devices or 1}),
        "backbone": backbone.model_copy(update={"max_tokens": prompter.max_tokens}),
        "encoder": encoder,
        "funnel": config.funnel.settled(sizes["train"]),
        "experts": config.experts.model_copy(update={"representations": config.routed}),
        "tagger": pin_endpoint(config.tagger) if categories else config.tagger,
        "judge": pin_endpoint(config.judge) if judged else config.judge,
    }
    plan = Plan(config.model_copy(update=settled), samples, layers, ks, sizes["train"], categories, judged)
    plan = plan if config.layers == "auto" else plan.at_layer(*layers)
    return plan if config.partition.k == "auto" else plan.at_k(*ks)


def pin_endpoint(endpoint: Endpoint) -> Endpoint:
    """With the exact revision of a model that is to be launched."""
    if not endpoint.launched:
        return endpoint
    model = resolve_model(ModelConfig(model=endpoint.model, revision=endpoint.revision))
    return endpoint.model_copy(update={"revision": model.revision})


def plan_latency(config: StudyConfig) -> Plan:
    plan = plan_study(config.model_copy(update={"tagger": TaggerConfig(enabled=False)}), "partition")
    architecture = read_architecture(plan.config.backbone)
    if config.representations == ["encoder"]:
        raise InputError("The latency flow needs average, attention or funnel among the representations.")
    _check_adaptable(config.backbone.model, architecture, plan.layers[0])
    if (longest := max(config.latency.prompt_tokens)) >= architecture.context:
        raise InputError(
            f"latency.prompt_tokens has {longest}, but the model reads {architecture.context - 1}."
        )
    if config.latency.engine == "vllm":
        find_vllm(config.vllm)
    return plan


def plan_without_clusters(config: StudyConfig) -> Plan:
    """For experts that do not come from a partition. Nothing is tagged or compared with baselines."""
    if isinstance(config.layers, list) and len(config.layers) > 1:
        raise InputError(f"One bundle needs one value in layers, not {config.layers}.")
    sections = {
        "partition": PartitionConfig(k=[1]),
        "tagger": TaggerConfig(enabled=False),
        "experts": config.experts.model_copy(update={"baselines": []}),
    }
    return plan_study(config.model_copy(update=sections), None)


def check_training(config: StudyConfig, out: str, workspace: str) -> None:
    """That the study has exactly one cell with experts, and that its bundle has a place to go."""
    axes: dict[str, Sequence[object]] = {
        "experts.representations": config.routed,
        "layers": config.layers if isinstance(config.layers, list) else [None],
        "partition.k": config.partition.k if isinstance(config.partition.k, list) else [None],
        "experts.regimes": config.experts.regimes,
    }
    for key, values in axes.items():
        if len(values) != 1:
            raise InputError(
                f"One bundle needs one value in {key}, not {values}. Compare several with `study`."
            )
    check_out(out, workspace)


def check_out(out: str, workspace: str) -> None:
    check_destination(Path(out))
    if "://" not in workspace and Path(workspace).resolve().is_relative_to(Path(out).resolve()):
        raise InputError(f"--out {out} would hold the workspace {workspace}. Keep the two apart.")


def _check_data(config: StudyConfig, rows: Sequence[StudySample], k: int, until: Until | None) -> None:
    if any(source.name == OVERALL for source in config.sources):
        raise InputError(f"sources: {OVERALL!r} names the scores over all sources. Choose another `name`.")
    train = [row for row in rows if row.split == "train"]
    distinct = len({row.user_turn for row in train})
    if isinstance(config.partition.k, list) and k > distinct:
        raise InputError(
            f"partition.k is {k}, but the training split has only {distinct} different questions "
            f"(of {len(rows)} rows). Lower K or add data."
        )
    if distinct < MIN_TRAIN_ROWS:
        raise InputError(
            f"The training split has {distinct} different questions (of {len(rows)} rows); "
            f"clustering needs at least {MIN_TRAIN_ROWS}."
        )
    held_out = sum(row.split == "validation" for row in rows)
    if "auto" in (config.layers, config.partition.k) and held_out < MIN_VALIDATION_ROWS:
        raise InputError(
            f"`auto` chooses on the validation split, which has {held_out} rows and needs "
            f"{MIN_VALIDATION_ROWS}. Add data, or give layers and partition.k as numbers."
        )
    if until is not None:
        return
    if not any(row.split == "test" for row in rows):
        raise InputError(
            f"None of the {len(rows)} rows, in {len({row.unit for row in rows})} groups, is in the test "
            "split, so nothing could be scored. Add data, mark test rows in a `split` column, "
            "or pass --until partition."
        )
    untrained = {row.source for row in rows} - {row.source for row in train}
    if untrained and "by_source" in config.experts.baselines:
        raise InputError(
            f"The source {min(untrained)!r} has no training rows, so it cannot have its own adapter. "
            "Take by_source out of experts.baselines."
        )


def _check_model(config: StudyConfig, architecture: Architecture, layer: int, until: Until | None) -> None:
    model, last = config.backbone.model, architecture.depth - 1
    if layer > last:
        raise InputError(
            f"layers has {layer}, but {model} has {architecture.depth} blocks, numbered 0 to {last}."
        )
    if until is None:
        regimes = {*config.experts.regimes, *(config.experts.baseline_regimes or ())}
        _check_adaptable(model, architecture, layer if "plugin" in regimes else None)


def _check_adaptable(model: str, architecture: Architecture, plugin_layer: int | None) -> None:
    if not architecture.causal:
        raise InputError(f"{model} is an encoder and cannot generate answers. Pass --until partition.")
    if missing := [name for name in PROJECTIONS if name not in architecture.linear_layers]:
        raise InputError(
            f"The blocks of {model} lack {', '.join(missing)}, which the experts adapt. "
            "Use a Llama-like model, or pass --until partition."
        )
    if plugin_layer == architecture.depth - 1:
        raise InputError(
            f"layers has {plugin_layer}, the last block of {model}, which leaves no block for a plugin "
            "adapter. Choose a lower layer, or experts.regimes: [all_layers]."
        )
