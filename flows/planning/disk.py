"""Estimate the size of a step's artifact. Tables with only a few numbers per row count as zero."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate

import torch

from flows.planning.plan import Plan
from router_core.backbone.architecture import Architecture, read_architecture
from router_core.backbone.batching import in_batches
from router_core.backbone.prompts import Prompt, Prompter
from router_core.backbone.resolve import resolve_model
from router_core.data.sample import SPLITS, StudySample
from router_core.errors import Unavailable
from router_core.partition.gates import KEPT
from router_core.partition.head import MAX_DIMENSIONS
from router_core.pooling.funnel import Funnel
from router_core.pooling.ngrams import MAX_ROWS, stored_bytes
from router_core.pooling.targets import DIMENSIONS
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.experts.systems import TrainedAdapter
from tasks.stages.partition.clusters import Reduced
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.projected import ProjectedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.training import TrainedFunnel
from tasks.stages.pooling.vectors import PooledVectors, Vectors
from tasks.stages.trunk import Trunk

_SAMPLE_ROWS = 1000  # per split. Rows are in a seeded random order, so the first ones are a fair sample
_FLOAT = 4


class DiskEstimate:
    def __init__(self, plan: Plan, resolved: bool) -> None:
        self._plan, self._resolved = plan, resolved
        self._model: Architecture | None = None
        self._states: dict[str, float] = {}
        with suppress(Unavailable):
            self._model = read_architecture(
                plan.config.backbone if resolved else resolve_model(plan.config.backbone)
            )

    def of(self, step: Step) -> float | None:
        """In bytes. None if the data or the model is unavailable."""
        if isinstance(step, TrainedAdapter | TrainedFunnel):
            return self._weights(step, self._model) if self._model else None
        if not isinstance(step, Samples | States | Targets | Vectors | Reduced | FitHeadToClusters):
            return 0
        if not (self._resolved and self._model):
            return None
        rows = self._plan.samples.rows
        match step:
            case Samples():
                return sum(len((row.user_turn + row.answer).encode()) for row in rows)
            case States():
                if step.batch not in self._states:  # it is the same for all layers
                    self._states[step.batch] = _states_bytes(step, self._model)
                return self._states[step.batch]
            case Reduced() if step.config.reducer == "umap":
                return len(rows) * step.config.dimensions * _FLOAT
            case Reduced():
                return self.of(step.vectors)
            case PooledVectors() if step.blend_targets:
                texts, units = zip(*((row.user_turn, row.unit) for row in rows[:MAX_ROWS]), strict=True)
                ngrams = stored_bytes(texts, units, DIMENSIONS)
                return len(rows) * self._width(step) * _FLOAT + ngrams
            case Targets():
                return len(rows) * DIMENSIONS * _FLOAT
            case FitHeadToClusters():
                kept = min(len(rows), sum(KEPT.values())) * self._width(step.novelty) * _FLOAT / 2
                width, voters = self._width(step.vectors), step.max_rows or len(rows)
                return (
                    (voters + width) * min(width, MAX_DIMENSIONS) + self._width(step.novelty) ** 2
                ) * _FLOAT + kept
        return len(rows) * self._width(step) * _FLOAT

    def _weights(self, step: TrainedAdapter | TrainedFunnel, model: Architecture) -> float | None:
        if isinstance(step, TrainedFunnel):
            with torch.device("meta"):
                return sum(p.numel() for p in Funnel(model.width, step.config.width).parameters()) * _FLOAT
        if step.first_block and not (self._resolved or self._plan.config.layers):
            return None
        copies = 7 if isinstance(step, Trunk) else 1  # with the optimiser's state, and its checkpoint
        return copies * model.lora_weights(step.settings.rank, step.first_block) * _FLOAT

    def _width(self, vectors: Vectors) -> int:
        """An encoder's or another pooler's width is unknown here. It is seldom above the backbone's."""
        assert self._model is not None
        if isinstance(vectors, ProjectedVectors):
            return DIMENSIONS
        return (
            vectors.trained.config.width if isinstance(vectors.trained, TrainedFunnel) else self._model.width
        )


def _states_bytes(step: States, model: Architecture) -> float:
    """Put a sample of each split into shards, and count the different states in each."""
    prompter = Prompter(step.backbone, model)
    token_bytes = model.width * getattr(torch, step.backbone.dtype).itemsize
    # Only the packed path is sure to give the same bits for the same start of a prompt.
    count = _different_states if model.causal and not model.obstacle else _all_states
    tokens = 0.0
    for split in SPLITS:
        if not (rows := [row for row in step.samples.rows if row.split == split]):
            continue
        sample = _first_rows(rows, step.turns > 1)
        pairs = [(prompter.routed(row, step.turns), prompter.answer(row)) for row in sample]
        columns = [([question], [t for t, _ in question.deciding()], [answer]) for question, answer in pairs]
        row_bytes = token_bytes * sum(_all_states(own) for row in columns for own in row) / len(sample)
        for shard in in_batches(columns, max(1, int(step.backbone.shard_mb * 1e6 / row_bytes))):
            for column in [*zip(*shard, strict=True)][: 3 if step.stores_answers(split) else 2]:
                tokens += count(prompt for own in column for prompt in own) * len(rows) / len(sample)
    return tokens * token_bytes


def _first_rows(rows: list[StudySample], by_unit: bool) -> list[StudySample]:
    """In the order of the shards, which keep a chat's rows together."""
    place = {unit: number for number, unit in enumerate(dict.fromkeys(row.unit for row in rows))}
    return (sorted(rows, key=lambda row: place[row.unit]) if by_unit else rows)[:_SAMPLE_ROWS]


def _all_states(prompts: Iterable[Prompt]) -> int:
    return sum(len(prompt.ids[prompt.span]) for prompt in prompts)


def _different_states(prompts: Iterable[Prompt]) -> int:
    """In a causal model, a token's state depends only on the tokens up to it."""
    prefixes: set[int] = set()
    for prompt in prompts:
        prefixes.update([*accumulate(prompt.ids, lambda prefix, token: hash((prefix, token)))][prompt.span])
    return len(prefixes)
