"""Train one LoRA adapter while its rate decays: an independent expert (5.2, A.4), or a branch of a trunk."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from peft import PeftModel

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.checkpoints import Checkpoints, CheckpointStore
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.experts.adapters import branch_of, new_adapter, save_adapter
from router_core.experts.batches import mix_in, repeat_shuffled
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, examples_of, to_examples, training_items
from router_core.experts.loss import measure_fit
from router_core.experts.lower_states import LowerStates
from router_core.experts.optimizer import Gradients, branch_optimizer, new_optimizer
from router_core.experts.validation import (
    MAX_VALIDATION_ROWS,
    MIN_ROWS_TO_REJECT,
    BestCheckpoint,
    Curves,
    steps_to_check,
)
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress

logger = logging.getLogger(__name__)

_CURVE_POINTS = 50


@dataclass(frozen=True)
class Losses:
    """Mean loss per answer token."""

    train_loss: float | None
    """The mean over the last tenth of the steps."""
    validation_loss: float | None
    kept_step: int
    """The step whose weights were saved. 0 means that it did not improve on its trunk."""
    curves: dict[str, dict[int, float]]
    """By split and step. A training loss is the mean since the point before it."""
    levelled: bool | None = None
    """For a trunk with enough validation rows: whether it had stopped improving on them."""

    @classmethod
    def of(cls, losses: Sequence[float], checked: dict[int, float], kept_step: int) -> Self:
        train_loss = fmean(losses[-math.ceil(len(losses) / 10) :]) if losses else None
        curves = {"train": _smoothed(losses), "validation": checked}
        return cls(train_loss, checked.get(kept_step), kept_step, curves)


@dataclass(frozen=True)
class Branching:
    """What a branch starts from, and the rows that keep it from forgetting what that has learned."""

    trunk: Path
    replayed: Sequence[Sample] = ()
    replay_share: float = 0.0
    after_steps: int | None = None
    """If it has all the trunk's rows: the trunk's steps. It goes on with the next batch, with momentum."""
    repeated: Sequence[Sample] = ()
    """Copies of some of its own rows, which it sees that much more often."""


@dataclass(frozen=True)
class AdapterSpec:
    """Everything that decides an adapter's weights, except for the base model."""

    train: Sequence[Sample]
    validation: Sequence[Sample]
    settings: LoraSettings
    first_block: int
    """The blocks from this one up are trained."""
    steps: int
    seed: int
    branching: Branching | None = None
    keep_best: bool = False
    """Whether to save the weights that do best on the validation rows, and not the last ones."""


def train_adapter(
    backbone: Backbone,
    spec: AdapterSpec,
    folder: Path,
    label: str = "lora",
    store: CheckpointStore | None = None,
) -> Losses:
    """Train the adapter, and save it as a PEFT folder. With a `store`, a stopped training resumes."""
    torch.manual_seed(spec.seed)
    settings, steps, lower = spec.settings, spec.steps, _lower_states(backbone, spec)
    validation = spec.validation[:MAX_VALIDATION_ROWS] if spec.keep_best else spec.validation
    held_out = to_examples(backbone.prompter, validation)
    validate = partial(
        AdaptiveBatchSize(settings.batch_size, "examples").run,
        partial(measure_fit, backbone, held_out, lower=lower),
    )
    items = training_items(
        backbone.config, [*spec.train, *(spec.branching.repeated if spec.branching else ())]
    )
    checks = steps_to_check(steps, math.ceil(len(items) / settings.batch_size))

    with _attached(backbone, spec) as (adapter, optimizer):
        weights = optimizer.param_groups[0]["params"]
        best = BestCheckpoint(weights, validate) if spec.keep_best and held_out else None
        checkpoints = Checkpoints(
            store, settings.checkpoint_seconds, [*weights, *(best.weights if best else ())], optimizer
        )
        position = checkpoints.restore() or {"losses": [], "best": None}
        losses: list[float] = position["losses"]
        done, started = len(losses), time.perf_counter()
        if done:
            logger.info("%s: resuming after step %d", label, done)
        if best and done:
            best.position, best.checked = position["best"], position.get("checked", [])
        elif best and _may_keep_the_trunk(spec):
            best.check(0)
        curves = Curves(backbone, held_out, steps, settings.batch_size)
        curves.start(losses, position.get("validated", []))

        rows = islice(_in_training_order(backbone, items, spec), done * settings.batch_size, None)
        batches = batches_of(backbone, rows, settings.batch_size)
        with progress(label, steps, "step", done) as bar:
            for loss in training_steps(backbone, batches, settings, steps, optimizer, done, lower):
                losses.append(check_finite(loss, label, len(losses) + 1))
                if best and len(losses) in checks:
                    best.check(len(losses))
                curves.add(len(losses), loss)
                so_far = {"best": best.position, "checked": best.checked} if best else {"best": None}
                checkpoints.save_if_due({"losses": losses, **so_far, "validated": curves.validated})
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
        if losses:
            throughput = (steps - done) * settings.batch_size / (time.perf_counter() - started)
            logger.info("%s: loss %.3f, %.1f examples per second", label, losses[-1], throughput)

        if best:
            best.restore()
            checked, kept_step = dict(best.checked), best.position["step"]
        else:
            checked, kept_step = {steps: validate().loss} if held_out else {}, steps
        save_adapter(adapter, folder)
    return Losses.of(losses, checked, kept_step)


def _smoothed(losses: Sequence[float]) -> dict[int, float]:
    """The mean of each window of steps, at the window's last step."""
    width = math.ceil(len(losses) / _CURVE_POINTS) or 1
    return {
        min(at + width, len(losses)): fmean(losses[at : at + width]) for at in range(0, len(losses), width)
    }


def _lower_states(backbone: Backbone, spec: AdapterSpec) -> LowerStates | None:
    """A branch's lower blocks do not change, so their output is cached, where that gives the same result."""
    if not (spec.branching and spec.first_block):
        return None
    lower = LowerStates(backbone, spec.first_block)
    return lower if lower.is_exact() else None


@contextmanager
def _attached(backbone: Backbone, spec: AdapterSpec) -> Iterator[tuple[PeftModel, torch.optim.Optimizer]]:
    if spec.branching:
        with branch_of(backbone, spec.branching.trunk, spec.first_block) as adapter:
            has_momentum = spec.branching.after_steps is not None
            yield adapter, branch_optimizer(backbone, spec.settings, spec.branching.trunk, has_momentum)
    else:
        with new_adapter(backbone, spec.settings, spec.first_block) as adapter:
            yield adapter, new_optimizer(backbone, spec.settings)


def _may_keep_the_trunk(spec: AdapterSpec) -> bool:
    return spec.branching is not None and (len(spec.validation) >= MIN_ROWS_TO_REJECT or not spec.steps)


def _in_training_order(
    backbone: Backbone, items: list[list[Sample]], spec: AdapterSpec
) -> Iterator[list[Sample]]:
    own, branching = repeat_shuffled(items, spec.seed), spec.branching
    if branching and branching.after_steps:
        return islice(own, branching.after_steps * spec.settings.batch_size, None)
    if not (branching and branching.replayed and branching.replay_share):
        return own
    replayed = repeat_shuffled(training_items(backbone.config, branching.replayed), spec.seed)
    return mix_in(own, replayed, branching.replay_share)


def training_steps(
    backbone: Backbone,
    batches: Iterator[list[Example]],
    settings: LoraSettings,
    steps: int | None,
    optimizer: torch.optim.Optimizer | None = None,
    done: int = 0,
    lower: LowerStates | None = None,
) -> Iterator[float]:
    """Train the attached adapter from step `done` on, and yield each step's loss.

    The rate falls to zero over the `steps`. Without them it stays as it is, and training has no end.
    """
    optimizer = optimizer or new_optimizer(backbone, settings)
    (group,), gradients = optimizer.param_groups, Gradients(backbone, settings, optimizer, lower)
    backbone.model.train()
    # The defaults of transformers' Trainer: no weight decay, linear decay to zero, clipping at 1.
    for step, batch in zip(count() if steps is None else range(done, steps), batches, strict=False):
        loss = gradients.compute(batch)
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        group["lr"] = settings.learning_rate * (1 - step / steps if steps else 1)
        optimizer.step()
        yield loss


def check_finite(loss: float, label: str, step: int) -> float:
    if not math.isfinite(loss):
        raise InputError(f"{label} diverged at step {step}. Lower experts.learning_rate.")
    return loss


def batches_of(backbone: Backbone, items: Iterator[list[Sample]], size: int) -> Iterator[list[Example]]:
    for batch in in_batches(items, size):
        yield [example for item in batch for example in examples_of(backbone.prompter, item)]
