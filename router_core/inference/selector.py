"""From a prompt's states to its route: pooling, then the head."""

from collections.abc import Sequence

import torch
from safetensors.torch import load
from torch import Tensor

from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import FUNNEL, GATES, HEAD
from router_core.inference.request import Route
from router_core.partition.gates import Gates
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.fixed import FIXED_POOLERS, Pooler, average_pool
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel import Funnel


class Selector:
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        self._routing, self._names, self._device = bundle.manifest.routing, bundle.names, device
        self.needs_attention = self._routing.representation == "attention"

        def tensors(name: str) -> dict[str, Tensor]:
            return {key: tensor.to(device) for key, tensor in load(bundle.read(name)).items()}

        self.head = RoutingHead(**tensors(HEAD))
        if self.head.votes.shape[1] != len(self._routing.clusters):
            raise bundle.damaged(f"routing.clusters must name the head's {self.head.votes.shape[1]} clusters")
        self._gates = Gates(**tensors(GATES)) if self._routing.added else None
        if self._gates and len(self._gates.biases) != len(self._routing.added):
            raise bundle.damaged(f"routing.added must name its {len(self._gates.biases)} gates")
        self._experts = [*self._routing.clusters, *self._routing.added]
        self.pool: Pooler = FIXED_POOLERS.get(self._routing.representation, average_pool)
        if self._routing.representation == "funnel":
            self.pool = FoldedFunnel(Funnel.from_weights(tensors(FUNNEL)))

    def from_states(self, texts: Sequence[TokenStates]) -> list[Route]:
        tokens = TokenBatch.of(texts, self._device)
        return self._route(self.pool(tokens), NoveltyVectors.average(tokens))

    def from_prefill(self, states: Tensor, weights: Tensor | None, span: slice) -> Route:
        """From one prompt's states [T, d] and, if `needs_attention`, its attention [1, heads, T, T]."""
        received = states.new_zeros(len(states)) if weights is None else weights[0].mean(dim=(0, 1))
        return self.from_states([TokenStates(states[span], received[span])])[0]

    def from_encoder(self, vectors: Tensor) -> list[Route]:
        vectors = vectors.to(self._device)
        return self._route(vectors, NoveltyVectors.whole(vectors))

    def _route(self, vectors: Tensor, general: NoveltyVectors) -> list[Route]:
        choices = self.head(vectors, general)
        if self._gates:
            choices = self._gates(choices, self.head.whiten(general), len(self._routing.clusters))
        routes = []
        for cluster, confidence, far in zip(
            choices.cluster.tolist(), choices.confidence.tolist(), choices.far.tolist(), strict=True
        ):
            expert_id = self._routing.fallback if far else self._experts[cluster]
            routes.append(Route(self._names[expert_id], expert_id, confidence, far))
        return routes
