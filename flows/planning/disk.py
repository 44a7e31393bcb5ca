"""Estimate the size of a step's artifact. Tables with only a few numbers per row count as zero."""

from contextlib import suppress
from functools import cached_property
from statistics import fmean

import torch

from flows.planning.plan import Plan
from router_core.backbone.architecture import Architecture, read_architecture
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import resolve_model
from router_core.errors import Unavailable
from router_core.partition.gates import KEPT
from router_core.partition.head import MAX_DIMENSIONS
from router_core.pooling.funnel import Funnel
from router_core.pooling.ngrams import MAX_ROWS, stored_bytes
from router_core.pooling.targets import DIMENSIONS
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.chosen import ChosenAdapter
from tasks.stages.experts.systems import TrainedAdapter
from tasks.stages.partition.clusters import Reduced
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.projected import ProjectedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.training import TrainedFunnel
from tasks.stages.pooling.vectors import PooledVectors, Vectors
from tasks.stages.trunk import FullAdapter

_SAMPLE_ROWS = 1000  # rows are in a seeded random order, so the first ones are a fair sample
_FLOAT = 4


class DiskEstimate:
    def __init__(self, plan: Plan, resolved: bool) -> None:
        self._plan, self._resolved = plan, resolved
        self._model: Architecture | None = None
        with suppress(Unavailable):
            self._model = read_architecture(
                plan.config.backbone if resolved else resolve_model(plan.config.backbone)
            )

    def of(self, step: Step) -> float | None:
        """In bytes. None if the data or the model is unavailable."""
        if isinstance(step, ChosenAdapter):
            return self.of(next(iter(step.candidates.values())))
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
            case States():  # per token: its vector, and the attention that it received
                number = getattr(torch, step.backbone.dtype).itemsize
                tokens = sum(self._tokens_per_row[: 2 if step.answers else 1])
                return len(rows) * tokens * (self._model.width * number + _FLOAT)
            case Reduced() if step.config.reducer == "umap":
                return len(rows) * step.config.dimensions * _FLOAT
            case Reduced():
                return self.of(step.vectors)
            case PooledVectors() if step.blend_targets:
                ngrams = stored_bytes([row.user_turn for row in rows[:MAX_ROWS]], DIMENSIONS)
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
        first_block = (
            step.first_block if isinstance(step, Adapter) else 0
        )  # a branch has the trunk's blocks too
        if first_block and not (self._resolved or self._plan.config.layers):
            return None
        copies = 3 if isinstance(step, FullAdapter) and step.is_trunk else 1  # with the optimiser's state
        return copies * model.lora_weights(step.settings.rank, first_block) * _FLOAT

    def _width(self, vectors: Vectors) -> int:
        """An encoder's or another pooler's width is unknown here. It is seldom above the backbone's."""
        assert self._model is not None
        if isinstance(vectors, ProjectedVectors):
            return DIMENSIONS
        return (
            vectors.trained.config.width if isinstance(vectors.trained, TrainedFunnel) else self._model.width
        )

    @cached_property
    def _tokens_per_row(self) -> list[float]:
        """In the question, and in the answer."""
        assert self._model is not None
        prompter = Prompter(self._plan.config.backbone, self._model)
        counts = (
            prompter.pooled_tokens(row, self._plan.turns) for row in self._plan.samples.rows[:_SAMPLE_ROWS]
        )
        return [fmean(side) for side in zip(*counts, strict=True)]
