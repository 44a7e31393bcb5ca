"""The systems that a study compares: routed experts for each partition, and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flows.preflight import Plan
from tasks.adapters import Adapter
from tasks.answers import Answers, MajorityAnswers
from tasks.domain import Domain
from tasks.partition import Partition
from tasks.scores import Scores


@dataclass(frozen=True)
class System:
    """A way to answer every test question."""

    columns: dict[str, Any]
    """How SQL knows it."""
    scores: Scores

    def adapters(self) -> Iterator[tuple[Adapter, dict[str, Any]]]:
        for expert, answers in self.scores.answers.items():
            if answers.adapter:
                yield answers.adapter, {**self.columns, "expert": expert}


def routed_systems(plan: Plan, partitions: Sequence[Partition]) -> Iterator[System]:
    for partition in partitions:
        if partition.vectors.representation in (plan.config.experts.representations or ()):
            clusters = {
                f"c{c}": Domain(plan.samples, partition=partition, cluster=c) for c in range(partition.k)
            }
            columns = {"system": "routed", **partition.columns}
            yield from _in_each_regime(plan, columns, clusters, plan.steps)


def baseline_systems(plan: Plan) -> Iterator[System]:
    config, samples = plan.config, plan.samples
    everything = Domain(samples)
    for baseline in config.experts.baselines:
        columns = {"system": baseline}
        match baseline:
            case "base":
                answers = Answers(everything, config.backbone, None, config.experts.generation_batch_size)
                yield System(columns, Scores(samples, {baseline: answers}, config.seed, baseline))
            case "majority":
                yield System(
                    columns, Scores(samples, {baseline: MajorityAnswers(samples)}, config.seed, baseline)
                )
            case "by_source":
                # A lone source's adapter is the multi-task adapter, and is trained only once.
                several = len(samples.sources) > 1
                sources = {name: Domain(samples, name) if several else everything for name in samples.sources}
                yield from _in_each_regime(plan, columns, sources, plan.steps)
            case "multi_task":
                yield from _in_each_regime(plan, columns, {baseline: everything}, plan.steps)
            case "multi_task_equal_compute":
                for k in plan.ks:
                    yield from _in_each_regime(
                        plan, {**columns, "k": k}, {baseline: everything}, k * plan.steps
                    )


def _in_each_regime(
    plan: Plan, columns: dict[str, Any], domains: Mapping[str, Domain], steps: int
) -> Iterator[System]:
    """An adapter a domain. What has no layer of its own is a plugin above each of the study's layers."""
    config, own_layer = plan.config, columns.get("layer")
    for regime in config.experts.regimes:
        for layer in plan.layers if regime == "plugin" and own_layer is None else [own_layer]:
            first_block = layer + 1 if regime == "plugin" and layer is not None else 0
            parts = [
                columns.get("representation", columns["system"]),
                None if layer is None else f"L{layer}",
                f"k{columns['k']}" if "k" in columns and len(plan.ks) > 1 else None,
                regime,
            ]
            name = " ".join(filter(None, parts))
            answers: dict[str, Answers | MajorityAnswers] = {}
            for expert, domain in domains.items():
                title = name if expert == columns["system"] else f"{name} {expert}"
                adapter = Adapter(
                    domain, config.backbone, config.experts.lora(), first_block, steps, config.seed, title
                )
                answers[expert] = Answers(
                    domain, config.backbone, adapter, config.experts.generation_batch_size
                )
            yield System(
                {**columns, "layer": layer, "regime": regime},
                Scores(plan.samples, answers, config.seed, name),
            )
