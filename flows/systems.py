"""The systems that a study compares: routed experts for each cell, and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flows.planning.plan import Plan
from router_core.data.sample import Split
from router_core.experts.config import Baseline, Regime
from tasks.stages.evaluation.answers import Answers, ByExpert, MajorityAnswers, VllmAnswers
from tasks.stages.evaluation.scores import Scores
from tasks.stages.evaluation.verdicts import Verdicts
from tasks.stages.experts.adapters import Adapter, ImportedAdapter
from tasks.stages.experts.subsets import RoutedSubset, Subset
from tasks.stages.partition.head import FitHeadToClusters

# By expert: the questions that it gets, and its adapter.
Experts = Mapping[str, tuple[Subset | RoutedSubset, Adapter | ImportedAdapter | None]]


@dataclass(frozen=True)
class System:
    """A way to answer every test question."""

    columns: dict[str, Any]
    """How SQL knows it."""
    scores: Scores

    def adapters(self) -> Iterator[tuple[Adapter, dict[str, Any]]]:
        for expert, answers in self.scores.answers.items():
            if isinstance(answers.adapter, Adapter):
                yield answers.adapter, {**self.columns, "expert": expert}


@dataclass(frozen=True)
class _Place:
    """Where a system's adapters sit."""

    regime: Regime
    layer: int | None

    @property
    def first_block(self) -> int:
        return self.layer + 1 if self.regime == "plugin" and self.layer is not None else 0


def routed_systems(plan: Plan, cells: Sequence[FitHeadToClusters]) -> Iterator[System]:
    routing = plan.config.routing
    for head in cells:
        partition, vectors = head.partition, head.vectors
        if vectors.representation not in plan.config.routed:
            continue
        for place in _places(plan, vectors.layer):
            name = _name(plan, vectors.representation, partition.k, place)
            experts: dict[str, tuple[Subset | RoutedSubset, Adapter | None]] = {}
            for cluster in range(partition.k):
                domain = Subset(plan.samples, partition=partition, cluster=cluster)
                adapter = _adapter(plan, domain, place, plan.steps, f"{name} c{cluster}")
                experts[f"c{cluster}"] = (
                    RoutedSubset(head, cluster) if routing.method == "head" else domain,
                    adapter,
                )
            # An adapter that is the fallback belongs to the system even where no test question reaches it.
            if routing.method == "head" or routing.fallback != "base":
                far = (
                    RoutedSubset(head, None)
                    if routing.method == "head"
                    else Subset(plan.samples, None, partition, None)
                )
                fallback = (
                    None
                    if routing.fallback == "base"
                    else _multi_task(plan, routing.fallback, partition.k, place)
                )
                experts[routing.fallback] = far, fallback
            yield system_of(plan, {"system": "routed", **partition.columns, **vars(place)}, name, experts)


def baseline_systems(plan: Plan) -> Iterator[System]:
    samples, everything = plan.samples, Subset(plan.samples)
    for baseline in plan.config.experts.baselines:
        columns = {"system": baseline}
        if baseline == "base":
            yield system_of(plan, columns, baseline, {baseline: (everything, None)})
        elif baseline == "majority":
            yield _scored(plan, columns, baseline, {baseline: MajorityAnswers(samples)})
        else:
            for k in plan.ks if baseline == "multi_task_equal_compute" else [None]:
                for place in _places(plan, None):
                    name = _name(plan, baseline, k, place)
                    experts: Experts = (
                        _by_source(plan, place, name)
                        if baseline == "by_source"
                        else {baseline: (everything, _multi_task(plan, baseline, k, place))}
                    )
                    yield system_of(plan, {**columns, "k": k, **vars(place)}, name, experts)


def _places(plan: Plan, own_layer: int | None) -> Iterator[_Place]:
    """What has no layer of its own is a plugin above each of the study's layers."""
    experts = plan.config.experts
    for regime in (own_layer is None and experts.baseline_regimes) or experts.regimes:
        for layer in plan.layers if regime == "plugin" and own_layer is None else [own_layer]:
            yield _Place(regime, layer)


def _name(plan: Plan, kind: str, k: int | None, place: _Place) -> str:
    layer = None if place.layer is None else f"L{place.layer}"
    return " ".join(filter(None, [kind, layer, f"k{k}" if k and len(plan.ks) > 1 else None, place.regime]))


def _adapter(plan: Plan, domain: Subset, place: _Place, steps: int, name: str) -> Adapter:
    config = plan.config
    return Adapter(domain, config.backbone, plan.lora, place.first_block, steps, config.seed, name)


def _multi_task(plan: Plan, baseline: Baseline, k: int | None, place: _Place) -> Adapter:
    k = k if baseline == "multi_task_equal_compute" else None
    adapter = _adapter(
        plan, Subset(plan.samples), place, (k or 1) * plan.steps, _name(plan, baseline, k, place)
    )
    even = plan.config.experts.multi_task_draws == "sources" and len(plan.samples.sources) > 1
    return replace(adapter, even_sources=even)


def _by_source(plan: Plan, place: _Place, name: str) -> Experts:
    # A lone source's adapter is the multi-task adapter, and is trained only once.
    sources = plan.samples.sources
    domains = {source: Subset(plan.samples, source if len(sources) > 1 else None) for source in sources}
    return {
        s: (domain, _adapter(plan, domain, place, plan.steps, f"{name} {s}")) for s, domain in domains.items()
    }


def system_of(
    plan: Plan, columns: dict[str, Any], name: str, experts: Experts, split: Split = "test"
) -> System:
    config = plan.config
    answers: ByExpert = {}
    for expert, (domain, adapter) in experts.items():
        common = domain, config.backbone, adapter, config.experts.generation_batch_size, split
        vllm = config.experts.engine == "vllm"
        answers[expert] = VllmAnswers(*common, system=name, vllm=config.vllm) if vllm else Answers(*common)
    return _scored(plan, columns, name, answers, split)


def _scored(
    plan: Plan, columns: dict[str, Any], name: str, answers: ByExpert, split: Split = "test"
) -> System:
    config = plan.config
    verdicts = Verdicts(
        plan.samples, answers, config.seed, name, split, endpoint=config.judge, vllm=config.vllm
    )
    return System(
        columns, Scores(plan.samples, answers, verdicts if plan.judged else None, config.seed, name, split)
    )
