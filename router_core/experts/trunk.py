"""Train the trunk at a steady learning rate. It has no planned end, so it can always go on."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from peft import PeftModel

from router_core.backbone.model import Backbone
from router_core.checkpoints import Checkpoints, CheckpointStore
from router_core.data.sample import Sample, StudySample
from router_core.experts.adapters import new_adapter, save_adapter
from router_core.experts.batches import repeat_shuffled
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples, training_items
from router_core.experts.loss import measure_fit
from router_core.experts.optimizer import new_optimizer, save_optimizer
from router_core.experts.schedule import (
    MIN_VALIDATION_ROWS,
    PROBE_FACTOR,
    Check,
    Schedule,
    kinds,
    levelled_at,
)
from router_core.experts.training import Losses, batches_of, check_finite, training_steps
from router_core.experts.validation import MAX_VALIDATION_ROWS, Curves
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress

logger = logging.getLogger(__name__)

_RECENCY = 8  # a step counts in the average with this power of its number, so mostly the last fifth does


def probe_rates(
    backbone: Backbone, train: Sequence[Sample], settings: Mapping[str, LoraSettings], steps: int, seed: int
) -> dict[str, float]:
    """Each probe's mean loss over its second half. All get the same batches, and the same first weights."""
    items, found = training_items(backbone.config, train), {}
    with progress("probes", steps * len(settings), "step") as bar:
        for name, own in settings.items():
            torch.manual_seed(seed)
            own = own.model_copy(update={"learning_rate": PROBE_FACTOR * own.learning_rate})
            batches, losses = batches_of(backbone, repeat_shuffled(items, seed), own.batch_size), []
            with new_adapter(backbone, own, 0):
                for loss in islice(training_steps(backbone, batches, own, None), steps):
                    losses.append(loss if math.isfinite(loss) else math.inf)
                    bar.update()
            found[name] = fmean(losses[steps // 2 :])
    return found


@dataclass
class History:
    """How far a trunk has come."""

    losses: list[float] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @classmethod
    def of(cls, position: dict[str, Any] | None) -> Self:
        return cls(position["losses"], [Check(*check) for check in position["checks"]]) if position else cls()

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def levelled_at(self) -> int | None:
        return levelled_at(self.checks)


class TrunkTraining:
    """A steady rate leaves noise in the weights. So their running average is what is validated and saved."""

    def __init__(
        self,
        backbone: Backbone,
        adapter: PeftModel,
        rows: tuple[Sequence[Sample], Sequence[StudySample]],
        settings: LoraSettings,
        seed: int,
        store: CheckpointStore,
    ) -> None:
        """`rows` are for training and for validation. It goes on from the checkpoint in `store`, if any."""
        self._backbone, self._adapter, self._settings = backbone, adapter, settings
        self._items, self._seed = training_items(backbone.config, rows[0]), seed
        self._kinds = [to_examples(backbone.prompter, own) for own in kinds(rows[1][:MAX_VALIDATION_ROWS])]
        self._held_out = [example for kind in self._kinds for example in kind]
        self._can_level = len(rows[1]) >= MIN_VALIDATION_ROWS
        self._validation_batch = AdaptiveBatchSize(4 * settings.batch_size, "examples")
        self._optimizer = new_optimizer(backbone, settings)
        self._weights = self._optimizer.param_groups[0]["params"]
        self._average = [weight.detach().clone() for weight in self._weights]
        self._checkpoints = Checkpoints(
            store, settings.checkpoint_seconds, [*self._weights, *self._average], self._optimizer
        )
        position = self._checkpoints.restore()
        self.history = History.of(position)
        self._schedule = Schedule(math.ceil(len(self._items) / settings.batch_size))
        self._validated = position["validated"] if position else []

    def run(self, label: str, expected: int, is_done: Callable[[History], bool]) -> None:
        """`is_done` is asked before each step. `expected` is only for the progress bar and the curves."""
        backbone, settings, history = self._backbone, self._settings, self.history
        first, curves = history.steps, Curves(backbone, self._held_out, expected, settings.batch_size)
        curves.start(history.losses, self._validated)
        if is_done(history):
            return
        if first:
            logger.info("%s: resuming after step %d", label, first)
        rows = islice(repeat_shuffled(self._items, self._seed), first * settings.batch_size, None)
        batches = batches_of(backbone, rows, settings.batch_size)
        with progress(label, expected, "step", first) as bar:
            for loss in training_steps(backbone, batches, settings, None, self._optimizer):
                step = history.steps + 1
                history.losses.append(check_finite(loss, label, step))
                with torch.no_grad():
                    torch._foreach_lerp_(self._average, self._weights, (_RECENCY + 1) / (_RECENCY + step))
                if step == (due := self._schedule.next_check(step)) and self._held_out:
                    history.checks.append(self._check())
                curves.add(step, loss)
                done = is_done(history)
                self._checkpoints.save_if_due({**vars(history), "validated": curves.validated}, now=done)
                bar.total = due if step > expected else expected
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                if done:
                    return

    def save(self, folder: Path) -> Losses:
        """As a PEFT folder, with the optimiser's state for the decays."""
        history, checks = self.history, list(self.history.checks)
        if self._held_out and not (checks and checks[-1].step == history.steps):
            checks.append(self._check())
        with self._averaged():
            save_adapter(self._adapter, folder)
        save_optimizer(self._backbone, self._optimizer, folder)
        losses = Losses.of(history.losses, {check.step: check.loss for check in checks}, history.steps)
        return replace(losses, levelled=history.levelled_at is not None if self._can_level else None)

    def _check(self) -> Check:
        with self._averaged():
            fits = [self._validation_batch.run(partial(measure_fit, self._backbone, k)) for k in self._kinds]
        wrong, losses = zip(*fits, strict=True)
        tokens = [sum(len(example.learned) for example in kind) for kind in self._kinds]
        return Check(self.history.steps, sum(wrong), fmean(losses, tokens), wrong)

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        def swap() -> None:
            for weight, average in zip(self._weights, self._average, strict=True):
                weight.data, average.data = average.data, weight.data

        swap()
        try:
            yield
        finally:
            swap()


@contextmanager
def trunk_training(
    backbone: Backbone,
    rows: tuple[Sequence[Sample], Sequence[StudySample]],
    settings: LoraSettings,
    seed: int,
    store: CheckpointStore,
) -> Iterator[TrunkTraining]:
    torch.manual_seed(seed)
    with new_adapter(backbone, settings, 0) as adapter:
        yield TrunkTraining(backbone, adapter, rows, settings, seed, store)
