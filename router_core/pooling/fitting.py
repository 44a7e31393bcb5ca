"""Fit a Funnel in memory and apply it, without Prefect or a workspace."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from router_core.backbone.batching import in_batches
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.prompts import Prompt
from router_core.backbone.resolve import resolve_model
from router_core.backbone.states import read_states
from router_core.backbone.tokens import SampleStates, TokenBatch, TokenStates
from router_core.data.languages import detect_language
from router_core.data.sample import Sample, Split
from router_core.errors import InputError
from router_core.pooling.config import DEFAULT_ENCODER, EncoderConfig, FunnelConfig
from router_core.pooling.encoder import encode, load_encoder
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel_training import train_funnel
from router_core.pooling.targets import content_targets, labels_of, mean_states, shared_parts
from router_core.progress import progress

_MIN_ROWS = 4
_PROMPTS_PER_BATCH = 256


@dataclass(frozen=True)
class FittedFunnel:
    """A trained Funnel, and the model whose hidden states it reads."""

    layer: int
    _backbone: Backbone
    _funnel: FoldedFunnel
    _width: int

    def transform(self, prompts: str | Sequence[str | Sample]) -> np.ndarray:
        """One vector per prompt, [prompts, width]. Compare them by cosine."""
        prompter, device = self._backbone.prompter, self._backbone.model.device
        rendered = (
            prompter.question(prompt) if isinstance(prompt, Sample) else prompter.chat([], prompt, [])
            for prompt in ([prompts] if isinstance(prompts, str) else prompts)
        )
        vectors = [torch.empty(0, self._width)]
        for batch in in_batches(rendered, _PROMPTS_PER_BATCH):
            states = read_states(self._backbone, batch, [self.layer])[self.layer]
            vectors.append(self._funnel(TokenBatch.of(states, device)).cpu())
        return torch.cat(vectors).numpy()


def fit_funnel(
    samples: Sequence[Sample],
    model: str,
    *,
    layer: int | None = None,
    encoder: str | None = None,
    seed: int = 0,
    device: str = "auto",
    **settings: Any,
) -> FittedFunnel:
    """Train a Funnel on the hidden states of `model`, a Hub id or a folder, at `layer` (default: the middle).

    `settings` are keys of the config's `funnel` section, such as `recipe`, `width` and `epochs`. Samples
    marked as validation or test are left out. All hidden states are kept in memory; for data that is too
    large for that, use the `study` flow.
    """
    config = FunnelConfig.parse(settings)
    if encoder is not None and config.recipe != "distilled":
        raise InputError(f"The {config.recipe} recipe uses no encoder. Leave out `encoder`, or `recipe`.")
    if config.ngrams:
        raise InputError("fit_funnel has no `ngrams`. Use the `train` flow for those.")
    rows = [replace(sample, split="train") for sample in samples if sample.split in (None, "train")]
    if len(rows) < _MIN_ROWS:
        raise InputError(f"Fitting a Funnel needs at least {_MIN_ROWS} training samples, not {len(rows)}.")
    if len(rows) > config.neighbor_rows:
        random.Random(seed).shuffle(rows)  # the targets' neighbours come from the first rows
    backbone = load_backbone(resolve_model(BackboneConfig.parse({"model": model, "device": device})))
    depth = backbone.architecture.depth
    layer = (depth - 1) // 2 if layer is None else layer
    if not 0 <= layer < depth:
        raise InputError(f"layer is {layer}, but {model} has {depth} blocks, numbered 0 to {depth - 1}.")

    ids = [str(number) for number in range(len(rows))]
    questions = _states(backbone, [backbone.prompter.question(row) for row in rows], layer)
    # The distilled recipe never reads the answers' states.
    distilled = config.recipe == "distilled"
    answers = (
        questions if distilled else _states(backbone, [backbone.prompter.answer(r) for r in rows], layer)
    )
    pairs = list(map(SampleStates, ids, questions, answers))

    targets = None
    if config.recipe != "paper":
        detected = [replace(row, language=row.language or detect_language(row)) for row in rows]
        labels = labels_of(detected, config.removes_language(encoder or DEFAULT_ENCODER))
        sides = (
            _encode(rows, encoder, device) if distilled else shared_parts(mean_states(pairs, ids), *labels)
        )
        vectors = content_targets(sides, *labels, neighbor_rows=config.neighbor_rows)
        targets = dict(zip(ids, torch.from_numpy(vectors).float(), strict=True))
    funnel, _ = train_funnel(_InMemory(pairs), targets, config, seed, backbone.model.device)
    return FittedFunnel(layer, backbone, FoldedFunnel(funnel), config.width)


def _states(backbone: Backbone, prompts: Sequence[Prompt], layer: int) -> list[TokenStates]:
    with progress("hidden states", len(prompts), "text") as bar:
        return read_states(backbone, prompts, [layer], bar.update)[layer]


def _encode(rows: Sequence[Sample], model: str | None, device: str) -> list[np.ndarray]:
    config = resolve_model(
        EncoderConfig.parse({"device": device} | ({} if model is None else {"model": model}))
    )
    encoder, sides = load_encoder(config), ([row.user_turn for row in rows], [row.answer for row in rows])
    return [encode(encoder, texts, config.batch_size) for texts in sides]


@dataclass(frozen=True)
class _InMemory:
    """Training pairs in the form that `train_funnel` reads."""

    train: list[SampleStates]

    @property
    def width(self) -> int:
        return self.train[0].question.states.shape[1]

    def count(self, split: Split) -> int:
        return len(self.train) if split == "train" else 0

    def pairs(self, split: Split, shuffle: random.Random | None = None) -> Iterator[SampleStates]:
        pairs = self.train[: self.count(split)]
        if shuffle:
            shuffle.shuffle(pairs)
        return iter(pairs)
