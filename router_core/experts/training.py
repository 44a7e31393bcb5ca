"""Train one LoRA adapter: an independent expert (section 5.2, A.4), a trunk, or a branch of a trunk."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch

from router_core.backbone.batching import in_batches
from router_core.backbone.model import Backbone
from router_core.checkpoints import Checkpoints, CheckpointStore
from router_core.data.sample import Sample
from router_core.errors import InputError
from router_core.experts.adapters import branch_of, new_adapter
from router_core.experts.batches import mix_in, repeat_shuffled
from router_core.experts.best_checkpoint import (
    MAX_VALIDATION_ROWS,
    MIN_ROWS_TO_REJECT,
    BestCheckpoint,
    steps_to_check,
)
from router_core.experts.config import LoraSettings
from router_core.experts.curves import Curves
from router_core.experts.examples import Example, examples_of, to_examples, training_items
from router_core.experts.gradients import Gradients
from router_core.experts.loss import measure_fit
from router_core.experts.lower_states import LowerStates
from router_core.experts.optimizer import branch_optimizer, new_optimizer, save_optimizer
from router_core.memory import AdaptiveBatchSize
from router_core.progress import progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Losses:
    """Mean loss per answer token."""

    train_loss: float | None
    """The mean over the last tenth of the steps."""
    validation_loss: float | None
    kept_step: int
    """The step whose weights were saved. 0 means that a branch did not improve on its trunk."""


@dataclass(frozen=True)
class Branching:
    """What a branch starts from, and what keeps it from forgetting the other clusters."""

    trunk: Path
    other_rows: Sequence[Sample] = ()
    other_share: float = 0.0


def train_adapter(
    backbone: Backbone,
    train: Sequence[Sample],
    validation: Sequence[Sample],
    settings: LoraSettings,
    *,
    first_block: int,
    steps: int,
    seed: int,
    folder: Path,
    label: str = "lora",
    store: CheckpointStore | None = None,
    branching: Branching | None = None,
    is_trunk: bool = False,
    later_steps: int = 0,
    keep_best: bool = False,
) -> Losses:
    """Train the blocks from `first_block` up, and save the adapter as a PEFT folder.

    A trunk stops `later_steps` before its rate reaches zero, because its branches finish the schedule. With
    `keep_best`, the saved weights are those that do best on the validation rows.
    """
    torch.manual_seed(seed)
    items = training_items(backbone.config, train)
    rows = repeat_shuffled(items, seed)
    if branching and branching.other_rows and branching.other_share:
        others = training_items(backbone.config, branching.other_rows)
        rows = mix_in(rows, repeat_shuffled(others, seed), branching.other_share)
    lower = LowerStates(backbone, first_block) if branching and first_block else None
    lower = lower if lower and lower.is_exact() else None
    validation = validation[:MAX_VALIDATION_ROWS] if keep_best or is_trunk else validation
    held_out = to_examples(backbone.prompter, validation)
    validate = partial(
        AdaptiveBatchSize(settings.batch_size, "examples").run,
        partial(measure_fit, backbone, held_out, lower=lower),
    )
    checks = steps_to_check(steps, math.ceil(len(items) / settings.batch_size))

    with (
        branch_of(backbone, branching.trunk, first_block)
        if branching
        else new_adapter(backbone, settings, first_block)
    ) as adapter:
        optimizer = (
            branch_optimizer(backbone, settings, branching.trunk)
            if branching
            else new_optimizer(backbone, settings)
        )
        weights = optimizer.param_groups[0]["params"]
        best = BestCheckpoint(weights, validate) if keep_best and held_out else None
        checkpoints = Checkpoints(
            store, settings.checkpoint_seconds, [*weights, *(best.weights if best else ())], optimizer
        )
        position = checkpoints.restore()
        losses: list[float] = position["losses"] if position else []
        done, started = len(losses), time.perf_counter()
        if position:
            logger.info("%s: resuming after step %d", label, done)
        if best and position:
            best.position = position["best"]
        elif best and branching and (len(validation) >= MIN_ROWS_TO_REJECT or not steps):
            best.check(0)
        curves = Curves(backbone, held_out, steps, settings.batch_size)
        curves.start(losses, position.get("validated", []) if position else [])

        batches = _batches(backbone, islice(rows, done * settings.batch_size, None), settings.batch_size)
        with progress(label, steps, "step", done) as bar:
            for loss in training_steps(
                backbone, batches, settings, steps, optimizer, done, lower, later_steps
            ):
                if not math.isfinite(loss):
                    raise InputError(
                        f"{label} diverged at step {len(losses) + 1}. Lower experts.learning_rate."
                    )
                losses.append(loss)
                if best and len(losses) in checks:
                    best.check(len(losses))
                curves.add(len(losses), loss)
                checkpoints.save_if_due(
                    {"losses": losses, "best": best.position if best else None, "validated": curves.validated}
                )
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
        if losses:
            throughput = (steps - done) * settings.batch_size / (time.perf_counter() - started)
            logger.info("%s: loss %.3f, %.1f examples per second", label, losses[-1], throughput)

        if best:
            best.restore()
            validation_loss, kept_step = best.position["loss"], best.position["step"]
        else:
            validation_loss, kept_step = validate().loss if held_out else None, steps
        adapter.save_pretrained(str(folder), save_embedding_layers=False)
        if is_trunk:
            save_optimizer(backbone, optimizer, folder)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    return Losses(fmean(losses[-math.ceil(steps / 10) :]) if losses else None, validation_loss, kept_step)


def training_steps(
    backbone: Backbone,
    batches: Iterator[list[Example]],
    settings: LoraSettings,
    steps: int,
    optimizer: torch.optim.Optimizer | None = None,
    done: int = 0,
    lower: LowerStates | None = None,
    later_steps: int = 0,
) -> Iterator[float]:
    """Train the attached adapter from step `done` on, and yield each step's loss."""
    optimizer = optimizer or new_optimizer(backbone, settings)
    (group,), gradients = optimizer.param_groups, Gradients(backbone, settings, optimizer, lower)
    backbone.model.train()
    # The defaults of transformers' Trainer: no weight decay, linear decay to zero, clipping at 1.
    for step, batch in zip(range(done, steps), batches, strict=False):
        loss = gradients.compute(batch)
        torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        group["lr"] = settings.learning_rate * (1 - step / (steps + later_steps))
        optimizer.step()
        yield loss


def seconds_per_step(
    backbone: Backbone, train: Sequence[Sample], settings: LoraSettings, first_block: int
) -> float:
    """Time two steps of a throwaway adapter, after one warm-up step."""
    items = training_items(backbone.config, train)[: 3 * settings.batch_size]
    batches = _batches(backbone, repeat_shuffled(items, seed=0), settings.batch_size)
    with new_adapter(backbone, settings, first_block):
        ends = [time.perf_counter() for _ in training_steps(backbone, batches, settings, steps=3)]
    return (ends[-1] - ends[0]) / 2


def _batches(backbone: Backbone, items: Iterator[list[Sample]], size: int) -> Iterator[list[Example]]:
    for batch in in_batches(items, size):
        yield [example for item in batch for example in examples_of(backbone.prompter, item)]
