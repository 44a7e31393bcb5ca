"""Time a plugin LoRA training step against transformers' Trainer with PEFT, on the same batches."""

import random
from collections.abc import Iterator
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.timing import report, require_agreement, timed
from benchmarks.workload import parse_workload, tolerance
from router_core.backbone.batching import in_batches
from router_core.backbone.targets import PROJECTIONS
from router_core.clock import now
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.training import training_steps

STEPS = 13  # the first step is a warm-up


class TakeTurns(TrainerCallback):
    """Times each of the Trainer's steps, and runs one of ours after it."""

    def __init__(self, ours: Iterator[float]) -> None:
        self.ours = ours
        self.our_steps: list[tuple[float, float]] = []
        self.their_seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.their_seconds.append(now() - self.started)
        self.our_steps.append(timed(lambda: next(self.ours)))


def main() -> None:
    samples, backbone, layer = parse_workload(__doc__)
    settings, device = LoraSettings(), backbone.model.device
    examples = to_examples(backbone.prompter, random.Random(0).sample(samples, STEPS * settings.batch_size))
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=list(PROJECTIONS),
        layers_to_transform=list(range(layer + 1, backbone.architecture.depth)),
    )
    model = AutoModelForCausalLM.from_pretrained(backbone.config.model, dtype=backbone.config.dtype)
    rows = [
        {"input_ids": e.ids, "labels": [t if n in e.learned else -100 for n, t in enumerate(e.ids)]}
        for e in examples
    ]

    with TemporaryDirectory() as folder, new_adapter(backbone, settings, layer + 1):
        turns = TakeTurns(
            training_steps(backbone, in_batches(examples, settings.batch_size), settings, STEPS)
        )
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        collate = DataCollatorForSeq2Seq(backbone.prompter.tokenizer)
        trainer = Trainer(get_peft_model(model, lora), arguments, collate, rows, callbacks=[turns])
        trainer.remove_callback(ProgressCallback)
        trainer.train()

    # A new adapter has no effect, so the first losses must agree. Later ones differ because of dropout.
    first_losses = torch.tensor([[turns.our_steps[0][1]], [trainer.state.log_history[0]["loss"]]])
    error = require_agreement(first_losses[0], first_losses[1], tolerance(backbone))
    theirs, ours = fmean(turns.their_seconds[1:]), fmean(seconds for seconds, _ in turns.our_steps[1:])
    report(f"A LoRA step above layer {layer}, mean of {STEPS - 1}", device, theirs, ours, error)


if __name__ == "__main__":
    main()
