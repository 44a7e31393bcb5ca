"""Time a LoRA training step against TRL's SFTTrainer, in each of TRL's fast set-ups. Needs `pip install trl`.

TRL forms the batches. After each of its steps, ours trains on the same rows, from the same initial weights.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.random_model import LlamaShape, random_backbone, stock_model
from benchmarks.timing import report, require_agreement, timed
from router_core import read_samples
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.resolve import resolve_model
from router_core.clock import now
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import Example, to_examples
from router_core.experts.training import training_steps

_NO_LOSS = -100
_FLAT = {"padding_free": True, "max_length": None}
_PACKED = {"packing": True, "max_length": 256, "per_device_train_batch_size": 3}


@dataclass(frozen=True)
class Setup:
    options: dict[str, Any] = field(default_factory=dict)
    """For `SFTConfig`."""
    by_length: bool = False
    """Sorts all rows by length, which is the best that `group_by_length` can do."""
    attention: str = "sdpa"
    weights: str | None = None
    """The base model's dtype, if it is not ours."""
    master_weights: bool = True
    """Without them the adapter is in bfloat16 too, and TRL casts nothing."""
    compiled: bool = False
    """Compiles each block, which TRL has no option for. Its `torch_compile` takes far longer to start."""


_EITHER = {
    "defaults": Setup({"activation_checkpointing": True}),
    "padded": Setup(),
    "by_length": Setup(by_length=True),
    "by_length_eager": Setup(by_length=True, attention="eager"),
    "padding_free": Setup(_FLAT),
    "packing": Setup(_PACKED),
    "packing_eager": Setup(_PACKED, attention="eager"),
    "by_length_compiled": Setup(by_length=True, compiled=True),
}
SETUPS = {
    "float32": _EITHER,
    "bfloat16": _EITHER
    | {
        "by_length_float32_weights": Setup(by_length=True, weights="float32"),
        "by_length_no_autocast": Setup({"bf16": False}, by_length=True),
        "by_length_all_bfloat16": Setup({"bf16": False}, True, master_weights=False),
        "by_length_eager_all_bfloat16": Setup({"bf16": False}, True, "eager", master_weights=False),
        "padding_free_all_bfloat16": Setup(_FLAT | {"bf16": False}, master_weights=False),
        "packing_eager_all_bfloat16": Setup(_PACKED | {"bf16": False}, False, "eager", master_weights=False),
        "by_length_eager_all_bfloat16_compiled": Setup(
            {"bf16": False}, True, "eager", master_weights=False, compiled=True
        ),
    },
}


class TakeTurns(TrainerCallback):
    """Times each of TRL's steps, and runs one of ours on the same rows after it."""

    def __init__(self, backbone: Backbone, settings: LoraSettings) -> None:
        self._backbone, self._settings = backbone, settings
        self.their_seconds: list[float] = []
        self.our_steps: list[tuple[float, float]] = []

    def see_batch(self, model: Any, arguments: Any, inputs: dict[str, Any]) -> None:
        self._inputs = inputs

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        batches = iter(lambda: self._batch, None)
        self._ours = training_steps(self._backbone, batches, self._settings, state.max_steps)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.their_seconds.append(now() - self._started)
        self._batch = list(_examples_in(self._inputs))
        self.our_steps.append(timed(lambda: next(self._ours)))


def _examples_in(inputs: dict[str, Any]) -> Iterator[Example]:
    """The rows of a padded or packed batch."""
    ids, labels = inputs["input_ids"], inputs["labels"].flatten()
    positions = inputs.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids)).flatten()
    starts = (positions == 0).nonzero().flatten().tolist()[1:]
    for tokens, own in zip(ids.flatten().tensor_split(starts), labels.tensor_split(starts), strict=True):
        if learned := (own != _NO_LOSS).nonzero().flatten().tolist():
            yield Example(tokens[: learned[-1] + 1].tolist(), learned)


def dataset(examples: list[Example]) -> Dataset:
    labels = [[t if place in e.learned else _NO_LOSS for place, t in enumerate(e.ids)] for e in examples]
    return Dataset.from_dict({"input_ids": [example.ids for example in examples], "labels": labels})


def compare(
    backbone: Backbone,
    base: Any,
    examples: list[Example],
    settings: LoraSettings,
    first_block: int,
    setup: Setup,
) -> tuple[float, float, float]:
    """TRL's and our mean seconds per step after the first, and the largest difference between the losses."""
    config, turns, warm_up = backbone.config, TakeTurns(backbone, settings), settings.batch_size
    if setup.by_length:
        examples = examples[:warm_up] + sorted(examples[warm_up:], key=lambda example: -len(example.ids))
    options = {
        "per_device_train_batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "bf16": config.dtype == "bfloat16",
        "activation_checkpointing": False,
        "use_cpu": backbone.model.device.type == "cpu",
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    with TemporaryDirectory() as folder, new_adapter(backbone, settings, first_block) as ours:
        model = get_peft_model(base, ours.peft_config["default"], autocast_adapter_dtype=setup.master_weights)
        set_peft_model_state_dict(model, get_peft_model_state_dict(ours))
        if setup.compiled:
            for block in base.get_submodule(backbone.architecture.blocks).children():
                block.compile(dynamic=True)
        model.register_forward_pre_hook(turns.see_batch, with_kwargs=True)
        trainer = SFTTrainer(
            model,
            SFTConfig(folder, **options | setup.options),
            train_dataset=dataset(examples),
            processing_class=backbone.prompter.tokenizer,
            callbacks=[turns],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    our_seconds, our_losses = zip(*turns.our_steps, strict=True)
    their_losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    exact = config.dtype == "float32" and not settings.dropout  # each side draws its own dropout
    losses = (torch.tensor(side)[:, None] for side in (our_losses, their_losses))
    error = require_agreement(next(losses), next(losses), 1e-3 if exact else 0.05)
    return fmean(turns.their_seconds[1:]), fmean(our_seconds[1:]), error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    weights.add_argument("--random", action="store_true", help="random weights in the shape of Llama-3.1-8B")
    parser.add_argument("--dtype", choices=list(SETUPS), default="float32")
    parser.add_argument("--setups", nargs="+", choices=list(SETUPS["bfloat16"]), help="default: all")
    parser.add_argument("--steps", type=int, default=8, help="after one warm-up step")
    parser.add_argument("--dropout", type=float, default=0, help="on both sides; 0 is the default of PEFT")
    parser.add_argument("--first-block", type=int, default=0, help="the lowest block with an adapter")
    arguments = parser.parse_args()
    setups, settings = SETUPS[arguments.dtype], LoraSettings.parse({"dropout": arguments.dropout})
    samples, rows = read_samples(arguments.data), (arguments.steps + 1) * settings.batch_size
    if unknown := set(arguments.setups or ()) - set(setups):
        parser.error(f"{min(unknown)} needs --dtype bfloat16")
    if not settings.batch_size < rows <= len(samples):
        parser.error(f"--steps must be from 1 to {len(samples) // settings.batch_size - 1} for this file")

    disable_progress_bars()
    folder = TemporaryDirectory()
    model = LlamaShape().save(Path(folder.name)) if arguments.random else arguments.model
    config = resolve_model(BackboneConfig(model=model, dtype=arguments.dtype))
    backbone = random_backbone(config) if arguments.random else load_backbone(config)

    def stock(setup: Setup) -> Any:
        dtype = setup.weights or config.dtype
        if arguments.random:
            return stock_model(config.model_copy(update={"dtype": dtype}), setup.attention)
        return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation=setup.attention)

    examples = to_examples(backbone.prompter, random.Random(0).sample(samples, rows))
    results = {}
    for name in arguments.setups or setups:
        torch.manual_seed(0)
        setup = setups[name]
        results[name] = compare(backbone, stock(setup), examples, settings, arguments.first_block, setup)
        theirs, ours, error = results[name]
        print(f"{name:38} TRL {theirs:.3f} s, ours {ours:.3f} s: {theirs / ours:.2f}x, losses {error:.1e}")
    best = min(results, key=lambda name: results[name][0] / results[name][1])
    what = f"A step in {arguments.dtype} against TRL's best set-up ({best})"
    report(what, backbone.model.device, *results[best])


if __name__ == "__main__":
    main()
