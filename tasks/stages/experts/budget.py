"""The steps and the learning rate of a run's adapters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router_core.backbone.config import BackboneConfig
from router_core.experts.config import ExpertsConfig, LoraSettings, Regime
from router_core.experts.schedule import trunk_steps
from tasks.stages.data.samples import Samples
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.branches import Branch
from tasks.stages.experts.subsets import Subset
from tasks.stages.partition.choices import Choice
from tasks.stages.trunk import Trunk, TrunkStep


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
    probed_rate: float | None = None
    found_steps: int | None = None
    """The total steps, if the config does not fix them and a trunk has found them."""
    choices: Sequence[Choice] = ()
    """Those that gave these two."""

    @property
    def steps(self) -> int:
        """Optimiser steps per expert."""
        config, k = self.config, self.trunk_k or min(self.ks)
        if total := config.total_steps or self.found_steps:
            return math.ceil(total / k)
        return config.steps or config.default_steps(self.train_examples, k)

    def total_steps(self, k: int) -> int:
        """Optimiser steps of a whole system of `k` experts. With a trunk, they are the same for every K."""
        if self.trunk_k:
            return self.config.total_steps or self.found_steps or self.trunk_k * self.steps
        return k * self.steps

    @property
    def lora(self) -> LoraSettings:
        """Without a trunk. A baseline that trains longer gets the same rate, as a lower one would harm it."""
        return self.config.lora(self.steps)

    def at_rate(self, rate: float) -> LoraSettings:
        return self.lora.model_copy(update={"learning_rate": rate})

    @property
    def trunk(self) -> Trunk | None:
        return self._trunk(self.trunk_k) if self.trunk_k and self.probed_rate else None

    @property
    def settings(self) -> LoraSettings:
        """With the rate that the experts and the baselines share."""
        return self.trunk.settings if self.trunk else self.lora

    def _trunk(self, k: int) -> Trunk:
        assert self.probed_rate
        steps = trunk_steps(self.total_steps(k), self.config.trunk_share)
        return Trunk(self.samples, self.backbone, self.at_rate(self.probed_rate), steps, self.seed)

    def branch(self, trunk: TrunkStep, subset: Subset, first_block: int, name: str) -> Branch:
        """A bundle's trunk has taken none of this run's steps."""
        steps, rate = self.total_steps(self.trunk_k or 1), self.lora.learning_rate
        if isinstance(trunk, Trunk):
            steps, rate = steps - trunk.steps, trunk.settings.learning_rate
        settings = self.at_rate(self.config.branch_rate * rate)
        return Branch(trunk, subset, self.backbone, settings, first_block, steps, self.seed, name)

    def one_adapter(self, name: str, k: int) -> Branch:
        """The trunk's decay on all rows and all blocks, for as many steps as `k` branches take together."""
        trunk = self._trunk(k)
        steps, rows = self.total_steps(k) - trunk.steps, Subset(self.samples)
        return Branch(trunk, rows, self.backbone, trunk.settings, 0, steps, self.seed, name, keeps_best=True)

    def adapter(self, subset: Subset, first_block: int, name: str, k: int | None = None) -> Adapter:
        """An adapter without a trunk. With `k`, it trains for as long as a system of `k` experts."""
        steps = self.total_steps(k) if k else self.steps
        return Adapter(subset, self.backbone, self.settings, first_block, steps, self.seed, name)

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
