"""The systems that a study compares: routed experts for each partition, and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from router_core.data.sample import Split
from router_core.evaluation.selection import SINGLE_ADAPTER
from router_core.experts.config import LOOKUP, Baseline
from router_core.partition.config import RoutingConfig
from tasks.engine.step import Columns
from tasks.stages.data.samples import Limit, Samples
from tasks.stages.experts.adapters import Adapter, ImportedAdapter
from tasks.stages.experts.branches import Branch
from tasks.stages.experts.budget import LoraTraining, Placement
from tasks.stages.experts.given_bundle import BundleSubset
from tasks.stages.experts.subsets import RoutedSubset, Subset
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.trunk import TRUNK, BundleTrunk, Trunk

TrainedAdapter = Adapter | Branch | Trunk
_VALIDATION_QUESTIONS = 1000


class Answerer(NamedTuple):
    """One expert of a system, or a baseline's one adapter, with the questions that it gets."""

    questions: Subset | RoutedSubset | BundleSubset
    adapter: TrainedAdapter | ImportedAdapter | BundleTrunk | None
    """None means the base model."""


@dataclass(frozen=True)
class System:
    """One way to answer every question of a split."""

    name: str
    columns: Columns
    samples: Samples
    experts: Mapping[str, Answerer]
    """By id. It is empty for the baselines that use no model."""
    split: Split = "test"
    limit: Limit = None

    @property
    def on_validation(self) -> Self:
        return replace(self, name=f"{self.name} validation", split="validation", limit=_VALIDATION_QUESTIONS)

    def adapters(self) -> Iterator[tuple[TrainedAdapter, Columns]]:
        """The adapters that have to be trained, including a trunk that answers no question itself."""
        found: dict[str, object] = {expert_id: expert.adapter for expert_id, expert in self.experts.items()}
        for adapter in list(found.values()):
            if isinstance(adapter, Branch):
                found[TRUNK] = adapter.trunk
        for expert_id, adapter in found.items():
            if isinstance(adapter, TrainedAdapter):
                yield adapter, {**self.columns, "expert": expert_id}


def train_experts(
    heads: Sequence[FitHeadToClusters], routed: Sequence[str], training: LoraTraining, config: RoutingConfig
) -> list[System]:
    """One adapter per cluster, for the representations named in `routed`: a branch, if there is a trunk."""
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
    samples, partition, trunk = training.samples, head.partition, training.trunk
    name = training.name(head.vectors.representation, partition.k, place)

    def members(cluster: int | None) -> Subset:
        return Subset(samples, partition=partition, cluster=cluster)

    def questions(cluster: int | None) -> Subset | RoutedSubset:
        return RoutedSubset(head, cluster) if config.method == "head" else members(cluster)

    def adapter(cluster: int) -> TrainedAdapter:
        own = members(cluster), place.first_block, f"{name} c{cluster}"
        return training.branch(trunk, *own) if trunk else training.adapter(*own)

    experts = {f"c{c}": Answerer(questions(c), adapter(c)) for c in range(partition.k)}
    # A fallback adapter belongs to the system, and to its bundle, even if no test question reaches it.
    if config.fallback == "trunk":
        experts[TRUNK] = Answerer(questions(None), trunk)
    elif config.fallback and config.fallback != "base":
        experts[config.fallback] = Answerer(
            questions(None), _multi_task(config.fallback, partition.k, place, training)
        )
    elif config.method == "head":
        experts["base"] = Answerer(questions(None), None)
    return System(name, {"system": "routed", **partition.columns, **vars(place)}, samples, experts)


def _baseline(baseline: Baseline, training: LoraTraining) -> Iterator[System]:
    samples, columns = training.samples, {"system": baseline}
    if baseline == "base":
        yield System(baseline, columns, samples, {baseline: Answerer(Subset(samples), None)})
    elif baseline in ("majority", LOOKUP):
        yield System(baseline, columns, samples, {})
    elif baseline == SINGLE_ADAPTER:  # with as many steps as all the experts together
        for k in [None] if training.trunk_k else training.ks:
            name = f"{baseline} k{k}" if k and len(training.ks) > 1 else baseline
            expert = Answerer(Subset(samples), training.one_adapter(name, k or 1))
            yield System(name, {**columns, "k": k, "regime": "all_layers"}, samples, {baseline: expert})
    else:
        for k in training.ks if baseline == "multi_task_equal_compute" else [None]:
            for place in training.placements(None):
                name = training.name(baseline, k, place)
                experts: dict[str, Answerer] = (
                    _by_source(name, place, training)
                    if baseline == "by_source"
                    else {baseline: Answerer(Subset(samples), _multi_task(baseline, k, place, training))}
                )
                yield System(name, {**columns, "k": k, **vars(place)}, samples, experts)


def _multi_task(baseline: Baseline, k: int | None, place: Placement, training: LoraTraining) -> Adapter:
    samples, k = training.samples, k if baseline == "multi_task_equal_compute" else None
    adapter = training.adapter(Subset(samples), place.first_block, training.name(baseline, k, place), k)
    return replace(
        adapter, even_sources=training.config.multi_task_draws == "sources" and len(samples.sources) > 1
    )


def _by_source(name: str, place: Placement, training: LoraTraining) -> dict[str, Answerer]:
    # With only one source, its adapter has the multi-task adapter's key, and is trained only once.
    samples, several = training.samples, len(training.samples.sources) > 1
    subsets = {source: Subset(samples, source if several else None) for source in samples.sources}
    return {
        source: Answerer(subset, training.adapter(subset, place.first_block, f"{name} {source}"))
        for source, subset in subsets.items()
    }
