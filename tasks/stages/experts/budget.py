"""The steps and the learning rate of a run's adapters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router_core.backbone.config import BackboneConfig
from router_core.experts.config import ExpertsConfig, LoraSettings, Regime
from tasks.stages.data.samples import Samples
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.branches import Branch
from tasks.stages.experts.subsets import Subset
from tasks.stages.trunk import TRUNK, FullAdapter, TrunkStep


@dataclass(frozen=True)
class Placement:
    """In which blocks a system's adapters differ from each other."""

    regime: Regime
    layer: int | None

    @property
    def first_block(self) -> int:
        return self.layer + 1 if self.regime == "plugin" and self.layer is not None else 0


@dataclass(frozen=True)
class LoraTraining:
    """The settings that all adapters of a run share, so that its systems can be compared."""

    samples: Samples
    backbone: BackboneConfig
    config: ExpertsConfig
    layers: Sequence[int]
    ks: Sequence[int]
    train_examples: int
    seed: int
    trunk_k: int | None = None
    """The K that the budget is computed for, if there is a trunk. It is trained before K can be chosen."""
    trunk_is_given: bool = False
    """Whether the trunk came with a bundle. It then takes no part of this run's steps or schedule."""

    @property
    def steps(self) -> int:
        """Optimiser steps per expert."""
        config, k = self.config, self.trunk_k or min(self.ks)
        if config.total_steps:
            return math.ceil(config.total_steps / k)
        return config.steps or config.default_steps(self.train_examples, k)

    def total_steps(self, k: int) -> int:
        """Optimiser steps of a whole system of `k` experts. With a trunk, they are the same for every K."""
        if self.trunk_k:
            return self.config.total_steps or self.trunk_k * self.steps
        return k * self.steps

    @property
    def lora(self) -> LoraSettings:
        """A baseline that trains longer gets the same learning rate: a lower one would handicap it."""
        return self.config.lora(
            self.steps, self.total_steps(self.trunk_k) if self.trunk_k and not self.trunk_is_given else None
        )

    def at_rate(self, rate: float) -> LoraSettings:
        return self.lora.model_copy(update={"learning_rate": rate})

    def trunk(self) -> FullAdapter | None:
        if not self.trunk_k:
            return None
        total = self.total_steps(self.trunk_k)
        steps = math.ceil(self.config.trunk_share * total)
        return FullAdapter(
            self.samples, self.backbone, self.lora, steps, self.seed, True, TRUNK, total - steps
        )

    def branch(self, trunk: TrunkStep, subset: Subset, first_block: int, name: str) -> Branch:
        """It starts at the learning rate at which the trunk stops."""
        total = self.total_steps(self.trunk_k or 1)
        steps = trunk.later_steps if isinstance(trunk, FullAdapter) else total
        settings = self.at_rate(self.config.branch_rate * self.lora.learning_rate * max(steps, 1) / total)
        return Branch(trunk, subset, self.backbone, settings, first_block, steps, self.seed, name)

    def adapter(self, subset: Subset, first_block: int, name: str, k: int | None = None) -> Adapter:
        """An adapter without a trunk. With `k`, it trains for as long as a system of `k` experts."""
        steps = self.total_steps(k) if k else self.steps
        return Adapter(subset, self.backbone, self.lora, first_block, steps, self.seed, name)

    def placements(self, own_layer: int | None) -> Iterator[Placement]:
        """A plugin system without a routing layer of its own is trained above each of the study's layers."""
        for regime in (own_layer is None and self.config.baseline_regimes) or self.config.regimes:
            for layer in self.layers if regime == "plugin" and own_layer is None else [own_layer]:
                yield Placement(regime, layer)

    def name(self, kind: str, k: int | None, place: Placement) -> str:
        layer = None if place.layer is None else f"L{place.layer}"
        return " ".join(
            filter(None, [kind, layer, f"k{k}" if k and len(self.ks) > 1 else None, place.regime])
        )
