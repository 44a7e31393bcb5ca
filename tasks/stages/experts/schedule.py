"""Choose the trunk's learning rate by short probes, and its length by training it."""

import math
import time
from dataclasses import dataclass, field, replace

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.experts.config import LoraSettings
from router_core.experts.schedule import (
    FALLBACK_PASSES,
    FALLBACK_STEPS,
    MIN_VALIDATION_ROWS,
    RATES,
    TIME_LIMIT,
    Schedule,
    probe_steps,
    total_steps,
    trunk_steps,
)
from router_core.experts.trunk import History, probe_rates
from router_core.partition.selection import Candidate
from router_core.team import TEAM
from storage.workspace import Workspace
from tasks.engine.sinks import KeyedBySinks
from tasks.stages.data.samples import Samples
from tasks.stages.experts.budget import LoraTraining
from tasks.stages.partition.choices import Choice, Decide
from tasks.stages.trunk import Trunk

MIN_TRUNK_STEPS = 16  # under a time limit
_TRIAL_WEIGHT = 4  # the pace of the trial steps counts as much as that of so many real ones


@dataclass(frozen=True)
class RateChoice(KeyedBySinks, Choice):
    setting = "learning rate"
    weight = "gpu"
    divisible = 1.0
    ignores = frozenset({"span"})

    samples: Samples
    backbone: BackboneConfig
    settings: dict[str, LoraSettings]
    """By learning rate."""
    steps: int
    """Of each probe."""
    seed: int

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        train = self.samples.of_split(workspace, "train")
        losses = probe_rates(shared_backbone(self.backbone), train, self.settings, self.steps, self.seed)
        best = min(losses, key=lambda rate: (losses[rate], float(rate)))
        reasons = {True: f"its probe of {self.steps} steps had the lowest loss", False: "a higher loss"}
        return [
            Candidate(rate, loss if math.isfinite(loss) else None, rate == best, reasons[rate == best])
            for rate, loss in losses.items()
        ]


@dataclass(frozen=True)
class Deadline:
    """When the whole run must end, and what is left to do after the trunk, counted in trunk steps."""

    end: float
    """As `time.time` counts."""
    step_seconds: float
    fixed: float
    per_step: float


@dataclass(frozen=True)
class LengthChoice(KeyedBySinks, Choice):
    """It trains the trunk to find the total steps. The `Trunk` of that length then only has to be saved."""

    setting = "total steps"
    version = 3
    weight = "gpu"
    divisible = 1.0
    label = "lora trunk"
    ignores = frozenset({"span"})

    samples: Samples
    backbone: BackboneConfig
    settings: LoraSettings
    seed: int
    share: float
    schedule: Schedule
    has_validation: bool
    seconds: float | None
    """The run's time limit."""
    deadline: Deadline | None = field(default=None, compare=False)

    @property
    def trunk(self) -> Trunk:
        return Trunk(self.samples, self.backbone, self.settings, 0, self.seed)

    @property
    def shares_checkpoint_with(self) -> Trunk:
        return self.trunk

    def end_of(self, history: History) -> int | None:
        """The trunk's steps without a time limit, if they are known yet."""
        if self.has_validation:
            return history.levelled_at
        return trunk_steps(self.schedule.fallback_steps, self.share)

    def expected_end(self, history: History) -> int:
        return self.end_of(history) or max(self.schedule.typical, self.schedule.next_check(history.steps + 1))

    def candidates(self, workspace: Workspace) -> list[Candidate]:
        with self.trunk.training(workspace, self.trunk) as training:
            history, started = training.history, time.time()
            first = history.steps

            def is_done(history: History) -> bool:
                if history.steps >= (self.end_of(history) or math.inf):
                    return True
                if self.deadline is None or history.steps < MIN_TRUNK_STEPS:
                    return False
                spent = time.time() - started + _TRIAL_WEIGHT * self.deadline.step_seconds
                pace = spent / (history.steps - first + _TRIAL_WEIGHT)
                rest = (
                    1 + self.deadline.fixed + self.deadline.per_step * (history.steps + 1)
                )  # with one more step
                return TEAM.get().agree(time.time() + pace * rest >= self.deadline.end)

            training.run(self.label, self.expected_end(history), is_done)
        steps = min(history.steps, self.end_of(history) or history.steps)
        if steps != self.end_of(history):
            reason = f"{TIME_LIMIT} stopped the trunk after {steps} steps"
        elif self.has_validation:
            reason = f"the trunk stopped improving on the validation rows after {steps} steps"
        else:
            reason = (
                f"with fewer than {MIN_VALIDATION_ROWS} validation rows, training makes {FALLBACK_PASSES} "
                f"passes, or at least {FALLBACK_STEPS} steps"
            )
        return [Candidate(total_steps(steps, self.share), None, True, reason)]


def choose_schedule(
    training: LoraTraining, validation_rows: int, seconds: float | None, decide: Decide
) -> LoraTraining:
    """The same rate and length serve the experts and the one adapter that they must beat."""
    config, share = training.config, training.config.trunk_share
    schedule = Schedule(math.ceil(training.train_examples / config.examples_per_step))
    has_validation = validation_rows >= MIN_VALIDATION_ROWS
    is_open = bool(training.trunk_k) and not (config.steps or config.total_steps)
    least = total_steps(schedule.shortest, share) if has_validation else schedule.fallback_steps

    rates, choices = config.single_adapter_rates or RATES, list[Choice]()
    if config.learning_rate and (training.trunk_k or not config.single_adapter_rates):
        rates = [config.learning_rate]
    total = least if is_open else training.total_steps(min(training.ks))
    steps = probe_steps(total, len(rates), asked_for=bool(config.single_adapter_rates))
    rate = max(rates)  # a run that is too short for probes has to learn fast
    if steps and len(rates) > 1:
        settings = {f"{rate:g}": training.at_rate(rate) for rate in rates}
        probes = RateChoice(training.samples, training.backbone, settings, steps, training.seed)
        rate = float(decide(probes) or rate)
        choices.append(probes)
    training = replace(training, probed_rate=rate)

    if is_open:
        trunk = training.samples, training.backbone, training.at_rate(rate), training.seed
        choices.append(LengthChoice(*trunk, share, schedule, has_validation, seconds))
        found = decide(choices[-1])
        training = replace(training, found_steps=int(found or total_steps(schedule.typical, share)))
    return replace(training, choices=choices)
