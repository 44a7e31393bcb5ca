"""The systems that a study compares: routed experts for each partition, and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from router_core.backbone.config import BackboneConfig
from router_core.data.sample import Split
from router_core.experts.config import Baseline, ExpertsConfig, LoraSettings, Regime
from router_core.partition.config import RoutingConfig
from tasks.engine.step import Columns
from tasks.stages.data.samples import Samples
from tasks.stages.experts.adapters import Adapter, ImportedAdapter
from tasks.stages.experts.subsets import RoutedSubset, Subset
from tasks.stages.partition.head import FitHeadToClusters


class Expert(NamedTuple):
    questions: Subset | RoutedSubset
    adapter: Adapter | ImportedAdapter | None
    """None means the base model."""


@dataclass(frozen=True)
class System:
    """One way to answer every question of a split."""

    name: str
    columns: Columns
    samples: Samples
    experts: Mapping[str, Expert]
    """By id. It is empty for the `majority` baseline, which uses no model."""
    split: Split = "test"

    def adapters(self) -> Iterator[tuple[Adapter, Columns]]:
        """The adapters that have to be trained."""
        for expert_id, expert in self.experts.items():
            if isinstance(expert.adapter, Adapter):
                yield expert.adapter, {**self.columns, "expert": expert_id}


@dataclass(frozen=True)
class Placement:
    """Which blocks a system's adapters change."""

    regime: Regime
    layer: int | None

    @property
    def first_block(self) -> int:
        return self.layer + 1 if self.regime == "plugin" and self.layer is not None else 0


@dataclass(frozen=True)
class LoraTraining:
    """The settings that all adapters of a run share, so that its systems can be compared."""

    samples: Samples
    backbone: BackboneConfig
    config: ExpertsConfig
    layers: Sequence[int]
    ks: Sequence[int]
    train_rows: int
    seed: int

    @property
    def steps(self) -> int:
        """Optimiser steps of one expert."""
        return self.config.steps or self.config.default_steps(self.train_rows, min(self.ks))

    @property
    def lora(self) -> LoraSettings:
        """A baseline that trains longer gets the same learning rate: a lower one would handicap it."""
        return self.config.lora(self.steps)

    def adapter(self, subset: Subset, first_block: int, name: str, experts: int = 1) -> Adapter:
        """It trains for as many steps as this number of `experts` together."""
        return Adapter(subset, self.backbone, self.lora, first_block, experts * self.steps, self.seed, name)

    def placements(self, own_layer: int | None) -> Iterator[Placement]:
        """A plugin system without a routing layer of its own is trained above each of the study's layers."""
        for regime in (own_layer is None and self.config.baseline_regimes) or self.config.regimes:
            for layer in self.layers if regime == "plugin" and own_layer is None else [own_layer]:
                yield Placement(regime, layer)

    def name(self, kind: str, k: int | None, place: Placement) -> str:
        layer = None if place.layer is None else f"L{place.layer}"
        return " ".join(
            filter(None, [kind, layer, f"k{k}" if k and len(self.ks) > 1 else None, place.regime])
        )


def train_experts(
    heads: Sequence[FitHeadToClusters], routed: Sequence[str], training: LoraTraining, config: RoutingConfig
) -> list[System]:
    """One adapter per cluster, for the representations named in `routed`."""
    return [
        _routed_system(head, place, training, config)
        for head in heads
        if head.vectors.representation in routed
        for place in training.placements(head.vectors.layer)
    ]


def train_baselines(training: LoraTraining) -> list[System]:
    return [system for baseline in training.config.baselines for system in _baseline(baseline, training)]


def _routed_system(
    head: FitHeadToClusters, place: Placement, training: LoraTraining, config: RoutingConfig
) -> System:
    samples, partition = training.samples, head.partition
    name = training.name(head.vectors.representation, partition.k, place)

    def members(cluster: int | None) -> Subset:
        return Subset(samples, partition=partition, cluster=cluster)

    def questions(cluster: int | None) -> Subset | RoutedSubset:
        return RoutedSubset(head, cluster) if config.method == "head" else members(cluster)

    experts = {
        f"c{c}": Expert(questions(c), training.adapter(members(c), place.first_block, f"{name} c{c}"))
        for c in range(partition.k)
    }
    # A fallback adapter belongs to the system, and to its bundle, even if no test question reaches it.
    if config.fallback != "base":
        experts[config.fallback] = Expert(
            questions(None), _multi_task(config.fallback, partition.k, place, training)
        )
    elif config.method == "head":
        experts["base"] = Expert(questions(None), None)
    return System(name, {"system": "routed", **partition.columns, **vars(place)}, samples, experts)


def _baseline(baseline: Baseline, training: LoraTraining) -> Iterator[System]:
    samples, columns = training.samples, {"system": baseline}
    if baseline == "base":
        yield System(baseline, columns, samples, {baseline: Expert(Subset(samples), None)})
    elif baseline == "majority":
        yield System(baseline, columns, samples, {})
    else:
        for k in training.ks if baseline == "multi_task_equal_compute" else [None]:
            for place in training.placements(None):
                name = training.name(baseline, k, place)
                experts: dict[str, Expert] = (
                    _by_source(name, place, training)
                    if baseline == "by_source"
                    else {baseline: Expert(Subset(samples), _multi_task(baseline, k, place, training))}
                )
                yield System(name, {**columns, "k": k, **vars(place)}, samples, experts)


def _multi_task(baseline: Baseline, k: int | None, place: Placement, training: LoraTraining) -> Adapter:
    samples, k = training.samples, k if baseline == "multi_task_equal_compute" else None
    adapter = training.adapter(Subset(samples), place.first_block, training.name(baseline, k, place), k or 1)
    return replace(
        adapter, even_sources=training.config.multi_task_draws == "sources" and len(samples.sources) > 1
    )


def _by_source(name: str, place: Placement, training: LoraTraining) -> dict[str, Expert]:
    # With only one source, its adapter has the multi-task adapter's key, and is trained only once.
    samples, several = training.samples, len(training.samples.sources) > 1
    subsets = {source: Subset(samples, source if several else None) for source in samples.sources}
    return {
        source: Expert(subset, training.adapter(subset, place.first_block, f"{name} {source}"))
        for source, subset in subsets.items()
    }
