"""The baseline that a user would train instead: one LoRA on all blocks. And whether the experts beat it."""

from dataclasses import dataclass, replace

from router_core.evaluation.selection import SINGLE_ADAPTER, choose_rate, choose_what_to_ship
from router_core.partition.selection import Candidate
from storage.tables import read_table
from storage.workspace import Workspace
from tasks.stages.evaluation.evaluator import Evaluator
from tasks.stages.evaluation.scores import Scores
from tasks.stages.experts.adapters import ChosenAdapter
from tasks.stages.experts.budget import LoraTraining
from tasks.stages.experts.subsets import Subset
from tasks.stages.experts.systems import Answerer, System
from tasks.stages.partition.choices import Choice
from tasks.stages.trunk import FullAdapter

MAX_VALIDATION_QUESTIONS = 1000


@dataclass(frozen=True)
class RateChoice(Choice):
    setting = "single_adapter rate"

    adapters: dict[str, FullAdapter]
    scores: dict[str, Scores]

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        losses = {
            rate: read_table(adapter.artifact(workspace), "adapters")[0]["validation_loss"]
            for rate, adapter in self.adapters.items()
        }
        return choose_rate({rate: own.by_row(workspace) for rate, own in self.scores.items()}, losses)


@dataclass(frozen=True)
class ShipChoice(Choice):
    setting = "ship"

    experts: Scores
    single: dict[str, Scores]
    """By learning rate."""
    adapter: ChosenAdapter

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        experts, single = self.experts, self.single[self.adapter.value(workspace)]
        units = {row.sample_id: row.unit for row in experts.samples.of_split(workspace, "validation")}
        return choose_what_to_ship(experts.by_row(workspace), single.by_row(workspace), units, experts.seed)


def train_single_adapter(training: LoraTraining, evaluate: Evaluator, can_validate: bool) -> list[System]:
    """It gets as many steps as all the experts together, at each of the learning rates that it tries."""
    config, samples, rate = training.config, training.samples, training.lora.learning_rate
    if SINGLE_ADAPTER not in config.baselines:
        return []
    rates = config.single_adapter_rates or ([rate / 2, rate, rate * 2] if can_validate else [rate])
    systems = []
    for k in [None] if training.trunk_k else training.ks:
        steps = training.total_steps(k or 1)
        name = f"{SINGLE_ADAPTER} k{k}" if k and len(training.ks) > 1 else SINGLE_ADAPTER
        adapters = {
            f"{r:g}": FullAdapter(
                samples, training.backbone, training.at_rate(r), steps, training.seed, False, f"{name} {r:g}"
            )
            for r in rates
        }
        choice = RateChoice(adapters, _validation_scores(adapters, evaluate)) if len(adapters) > 1 else None
        expert = Answerer(Subset(samples), ChosenAdapter(adapters, choice, name))
        columns = {"system": SINGLE_ADAPTER, "k": k, "regime": "all_layers"}
        systems.append(System(name, columns, samples, {SINGLE_ADAPTER: expert}))
    return systems


def choose_to_ship(routed: System, single: ChosenAdapter, evaluate: Evaluator) -> ShipChoice:
    return ShipChoice(_validate(routed, evaluate), _validation_scores(single.candidates, evaluate), single)


def _validation_scores(adapters: dict[str, FullAdapter], evaluate: Evaluator) -> dict[str, Scores]:
    return {
        rate: _validate(
            System(a.name, {}, a.samples, {SINGLE_ADAPTER: Answerer(Subset(a.samples), a)}), evaluate
        )
        for rate, a in adapters.items()
    }


def _validate(system: System, evaluate: Evaluator) -> Scores:
    name = f"{system.name} validation"
    return evaluate([replace(system, name=name, split="validation", limit=MAX_VALIDATION_QUESTIONS)])[0][0]
