"""The bytes that a step's artifact takes. Tables of a few numbers a row count as nothing."""

from contextlib import suppress
from functools import cached_property
from statistics import fmean

import torch

from flows.planning.plan import Plan
from router_core.backbone.architecture import Architecture, read_architecture
from router_core.backbone.prompts import Prompter
from router_core.backbone.resolve import resolve_model
from router_core.errors import Unavailable
from router_core.experts.config import PROJECTIONS
from router_core.partition.gates import KEPT
from router_core.partition.head import MAX_DIMENSIONS
from router_core.pooling.funnel import Funnel
from router_core.pooling.targets import DIMENSIONS
from tasks.engine.step import Step
from tasks.stages.data.samples import Samples
from tasks.stages.experts.adapters import Adapter
from tasks.stages.partition.clusters import Reduced
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import Targets
from tasks.stages.pooling.training import TrainedFunnel
from tasks.stages.pooling.vectors import Vectors

_TOKENIZED = 1000  # rows, which are in a seeded order
_FLOAT = 4


class DiskEstimate:
    def __init__(self, plan: Plan, settled: bool) -> None:
        self._plan, self._settled = plan, settled
        self._model: Architecture | None = None
        with suppress(Unavailable):
            self._model = read_architecture(
                plan.config.backbone if settled else resolve_model(plan.config.backbone)
            )

    def of(self, step: Step) -> float | None:
        """None where the data or the model is out of reach."""
        if isinstance(step, Adapter | TrainedFunnel):
            return self._weights(step, self._model) if self._model else None
        if not isinstance(step, Samples | States | Targets | Vectors | Reduced | FitHeadToClusters):
            return 0
        if not (self._settled and self._model):
            return None
        rows = self._plan.samples.rows
        match step:
            case Samples():
                return sum(len((row.user_turn + row.answer).encode()) for row in rows)
            case States():  # a vector a token, and the attention that it received
                number = getattr(torch, step.backbone.dtype).itemsize
                return len(rows) * self._tokens_a_row * (self._model.width * number + _FLOAT)
            case Reduced() if step.config.reducer == "umap":
                return len(rows) * step.config.dimensions * _FLOAT
            case Reduced():
                return self.of(step.vectors)
            case Targets():
                return len(rows) * DIMENSIONS * _FLOAT
            case FitHeadToClusters():
                kept = min(len(rows), sum(KEPT.values())) * self._width(step.general) * _FLOAT / 2
                width = self._width(step.vectors)
                return (
                    (len(rows) + width) * min(width, MAX_DIMENSIONS) + self._width(step.general) ** 2
                ) * _FLOAT + kept
        return len(rows) * self._width(step) * _FLOAT

    def _weights(self, step: Adapter | TrainedFunnel, model: Architecture) -> float | None:
        if isinstance(step, TrainedFunnel):
            with torch.device("meta"):
                return sum(p.numel() for p in Funnel(model.width, step.config.width).parameters()) * _FLOAT
        if step.first_block and not (self._settled or self._plan.config.layers):
            return None
        a_block = step.settings.rank * sum(model.linear_layers.get(name, 0) for name in PROJECTIONS)
        return (model.depth - step.first_block) * a_block * _FLOAT

    def _width(self, vectors: Vectors) -> int:
        """An encoder's own is not in every encoder's config, and is seldom above the backbone's."""
        assert self._model is not None
        return vectors.funnel.config.width if vectors.funnel else self._model.width

    @cached_property
    def _tokens_a_row(self) -> float:
        assert self._model is not None
        prompter = Prompter(self._plan.config.backbone, self._model)
        return fmean(map(prompter.pooled_tokens, self._plan.samples.rows[:_TOKENIZED]))
