"""Train the finder on wrapped copies of training questions, or take a bundle's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from router_core.backbone.batching import in_batches
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.backbone.states import read_states
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import FINDER
from router_core.memory import AdaptiveBatchSize
from router_core.pooling.finder import Finder, fit_spelling, labelled_views
from router_core.pooling.wrapping import spelling_examples, wrapped_copies
from router_core.progress import progress
from storage.workspace import Workspace
from tasks.engine.step import BatchedStep, Step
from tasks.stages.data.samples import Samples
from tasks.stages.trunk import with_adapter

_COPIES_AT_ONCE = 64


@dataclass(frozen=True)
class TrainedFinder(BatchedStep):
    """One forward pass serves the finders of all layers."""

    stage = "finder"
    version = 3
    weight = "gpu"
    ignores = frozenset({"max_answer_tokens"})

    samples: Samples
    backbone: BackboneConfig
    layer: int
    trunk: Step

    @property
    def label(self) -> str:
        return f"finder L{self.layer}"

    @property
    def batch(self) -> str:
        return replace(self, layer=0).key

    @classmethod
    def build_together(cls, workspace: Workspace, outs: Sequence[tuple[Self, Path]]) -> None:
        first, layers = outs[0][0], [step.layer for step, _ in outs]
        backbone, train = shared_backbone(first.backbone), first.samples.of_split(workspace, "train")
        tokens = AdaptiveBatchSize(first.backbone.batch_tokens, "tokens")
        copies = [(backbone.prompter.question(copy.sample), copy.question) for copy in wrapped_copies(train)]
        copies.sort(key=lambda copy: copy[0].ids)  # neighbours share the most
        found = {layer: list[tuple[np.ndarray, np.ndarray]]() for layer in layers}
        with with_adapter(backbone, first.trunk, workspace), progress("finder", len(copies), "text") as bar:
            for batch in in_batches(copies, _COPIES_AT_ONCE):
                read = partial(read_states, backbone, [prompt for prompt, _ in batch], layers, bar.update)
                for layer, states in tokens.run(read).items():
                    for (prompt, question), own in zip(batch, states, strict=True):
                        found[layer].append(labelled_views(own, prompt.turns[-1], question))
        spelling = fit_spelling(*spelling_examples(train))
        for step, out in outs:
            views, asks = map(np.concatenate, zip(*found[step.layer], strict=True))
            (out / FINDER).write_bytes(Finder.fit(views, asks, spelling).to_bytes())


@dataclass(frozen=True)
class BundleFinder(Step):
    """An added expert's gate must learn from the tokens that it will be given."""

    stage = "given"
    version = 1
    label = "copy finder"

    digest: str
    bundle: Bundle = field(compare=False)

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        return cls(bundle.manifest.files[FINDER], bundle) if FINDER in bundle.manifest.files else None

    def build(self, workspace: Workspace, out: Path) -> None:
        (out / FINDER).write_bytes(self.bundle.read(FINDER))


FinderStep = TrainedFinder | BundleFinder


def train_finders(
    samples: Samples, backbone: BackboneConfig, trunk: Step | None, layers: Sequence[int]
) -> dict[int, FinderStep | None]:
    """By layer. The paper's recipe has no trunk and no finder, and with `span: all` there are no turns."""
    if trunk is None or backbone.span == "all":
        return dict.fromkeys(layers)
    return {layer: TrainedFinder(samples, backbone, layer, trunk) for layer in layers}


def load_finder(step: FinderStep, workspace: Workspace) -> Finder:
    return Finder.from_bytes(step.artifact(workspace).verified(FINDER))
