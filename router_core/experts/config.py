"""Settings of the experts and their baselines."""

import math
from typing import Final, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from router_core.backbone.config import BackboneConfig
from router_core.pooling.config import Representation
from router_core.settings import Settings, Several

Regime = Literal["plugin", "all_layers"]
Baseline = Literal[
    "base", "single_adapter", "by_source", "multi_task", "multi_task_equal_compute", "majority", "lookup"
]
LOOKUP: Final = "lookup"

_BASELINES: list[Baseline] = ["base", "single_adapter"]
TRUNK_SETTINGS = ("trunk_share", "branch_rate")
_LEAST_BATCH, _MOST_BATCH, _STEPS_PER_PASS = 8, 128, 1000


def default_batch_size(examples: int) -> int:
    """The largest power of two that leaves a pass enough steps. It is the same for any number of workers."""
    return min(max(1 << (examples // _STEPS_PER_PASS).bit_length() >> 1, _LEAST_BATCH), _MOST_BATCH)


class _SharedSettings(Settings):
    operational = frozenset({"gradient_checkpointing", "checkpoint_seconds"})

    rank: PositiveInt = 16
    """LoRA's r."""
    alpha: PositiveInt = 32
    """LoRA's alpha."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """Dropout on the adapter's input."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Default: with `nf4`, or once a single example does not fit."""
    checkpoint_seconds: NonNegativeFloat = 300
    """Seconds between two checkpoints, which is the most training time that a crash can lose."""

    def starts_with_checkpointing(self, backbone: BackboneConfig) -> bool:
        """Quantisation is chosen where memory is short, so it turns gradient checkpointing on by default."""
        if self.gradient_checkpointing is None:
            return backbone.quantization != "none"
        return self.gradient_checkpointing


class LoraSettings(_SharedSettings):
    """The part of `experts` that shapes one adapter."""

    batch_size: PositiveInt = _LEAST_BATCH
    learning_rate: PositiveFloat = 2e-4


class ExpertsConfig(_SharedSettings):
    """The `experts` section."""

    recipe: Literal["shared", "independent"] = "shared"
    """`shared` trains a trunk on all rows, then a branch per cluster. `independent` is the paper's recipe."""
    representations: Several[Representation] | None = None
    """The representations whose clusters get experts. Default: all of the study's."""
    baselines: Several[Baseline] = Field(default_factory=_BASELINES.copy)  # a form must not send it
    """The systems to compare with. Default: `base` and `single_adapter`; for `independent`, the paper's.

    `train` always adds `lookup`.
    """
    regimes: Several[Regime] = Field(default=["plugin"], min_length=1)
    """The blocks in which experts differ: those above the routing layer (`plugin`), or `all_layers`."""
    baseline_regimes: Several[Regime] | None = Field(default=None, min_length=1)
    """The regimes of the baselines and of the encoder's experts. Default: the same as `regimes`."""
    multi_task_draws: Literal["rows", "sources"] = "rows"
    """Whether the multi-task adapters sample every row equally often, or every source."""
    batch_size: PositiveInt | None = None
    """Examples per step, for all workers together. Default: 8, and from 16,000 examples on more, up to 128.

    A conversation is one example, however many of its turns are learned.
    """
    steps: PositiveInt | None = None
    """Optimiser steps per expert. Default without a trunk: two passes over a cluster, from 20 to 2,000."""
    total_steps: PositiveInt | None = None
    """Optimiser steps of all experts together, with the trunk. Default: until validation stops improving."""
    trunk_share: float = Field(default=2 / 3, gt=0, lt=1)
    """For `shared`: the share of the total steps that the trunk takes."""
    branch_rate: PositiveFloat = 1.0
    """For `shared`: a branch's first learning rate, as a multiple of the trunk's."""
    single_adapter_rates: Several[PositiveFloat] | None = Field(default=None, min_length=1)
    """The learning rates to probe, for `single_adapter` and the trunk. Default: 1e-4, 3e-4 and 1e-3."""
    ship: Literal["best", "experts"] = "best"
    """With `best`, `train` ships `single_adapter` unless the experts beat it on the validation split."""
    learning_rate: PositiveFloat | None = None
    """The highest learning rate of AdamW. Default: chosen by probes, or without a trunk from 2e-4 to 2e-3."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """The engine that answers the test questions."""
    generation_batch_size: PositiveInt = 32
    """The most test questions that the `transformers` engine answers at once."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.steps and self.total_steps:
            raise ValueError("steps and total_steps both set the length of training. Set only one of them")
        for name in TRUNK_SETTINGS:
            if self.recipe != "shared" and getattr(self, name) != ExpertsConfig.model_fields[name].default:
                raise ValueError(f"{name} needs `recipe: shared`")
        named = "baselines" in self.model_fields_set and "single_adapter" in self.baselines
        if self.single_adapter_rates and not (self.recipe == "shared" or named):
            raise ValueError("single_adapter_rates needs a trunk, or single_adapter among the baselines")
        return self

    def without_trunk(self) -> Self:
        defaults = {name: ExpertsConfig.model_fields[name].default for name in TRUNK_SETTINGS}
        return self.model_copy(update={"recipe": "independent", **defaults})

    def lora(self, steps: int) -> LoraSettings:
        """Short runs get a higher rate: at the paper's, a few dozen steps do not even teach the format."""
        rate = self.learning_rate or min(2e-3, max(2e-4, 0.04 / steps))
        shared = self.model_dump(include=set(_SharedSettings.model_fields))
        return LoraSettings(**shared, batch_size=self.examples_per_step, learning_rate=rate)

    @property
    def examples_per_step(self) -> int:
        """Planning sets it from the data."""
        return self.batch_size or _LEAST_BATCH

    def default_steps(self, train_rows: int, k: int) -> int:
        return min(2000, max(20, math.ceil(2 * train_rows / k / self.examples_per_step)))
