"""Settings of the experts and their baselines."""

import math
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from router_core.pooling.config import Representation
from router_core.settings import Settings, Several

Regime = Literal["plugin", "all_layers"]
Baseline = Literal["base", "by_source", "multi_task", "multi_task_equal_compute", "majority"]

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "gate_proj")


class _SharedSettings(Settings):
    operational = frozenset({"gradient_checkpointing", "checkpoint_seconds"})

    rank: PositiveInt = 16
    """LoRA's r."""
    alpha: PositiveInt = 32
    """LoRA's alpha."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """Dropout on the adapter's input."""
    batch_size: PositiveInt = 8
    """Examples per step."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time."""
    checkpoint_seconds: NonNegativeFloat = 300
    """Seconds between two checkpoints, which is the most training time that a crash can lose."""


class LoraSettings(_SharedSettings):
    """The part of `experts` that shapes one adapter."""

    learning_rate: PositiveFloat = 2e-4


class ExpertsConfig(_SharedSettings):
    """The `experts` section."""

    representations: Several[Representation] | None = None
    """The representations whose clusters get experts. Default: all of the study's."""
    baselines: Several[Baseline] = Field(
        default=["base", "by_source", "multi_task", "multi_task_equal_compute"]
    )
    """The systems to compare with."""
    regimes: Several[Regime] = Field(default=["plugin"], min_length=1)
    """`plugin` adapts the blocks above the routing layer; `all_layers` adapts every block."""
    baseline_regimes: Several[Regime] | None = Field(default=None, min_length=1)
    """The regimes of the baselines and of the encoder's experts. Default: the same as `regimes`."""
    multi_task_draws: Literal["rows", "sources"] = "rows"
    """Whether the multi-task adapters sample every row equally often, or every source."""
    steps: PositiveInt | None = None
    """Optimiser steps of every adapter. Default: two passes over an average cluster, from 20 to 2,000."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate of AdamW. Default: 0.04 / steps, from 2e-4 to 2e-3."""
    engine: Literal["transformers", "vllm"] = "transformers"
    """The engine that answers the test questions."""
    generation_batch_size: PositiveInt = 32
    """Prompts per batch when transformers answers the test questions."""

    def lora(self, steps: int) -> LoraSettings:
        """Short runs get a higher rate: at the paper's, a few dozen steps do not even teach the format."""
        rate = self.learning_rate or min(2e-3, max(2e-4, 0.04 / steps))
        return LoraSettings(**self.model_dump(include=set(_SharedSettings.model_fields)), learning_rate=rate)

    def default_steps(self, train_rows: int, k: int) -> int:
        return min(2000, max(20, math.ceil(2 * train_rows / k / self.batch_size)))
