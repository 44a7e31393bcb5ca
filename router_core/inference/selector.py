"""From a prompt's states to its route: pooling, then the head."""

from collections.abc import Sequence

import torch
from safetensors.numpy import load as load_arrays
from safetensors.torch import load
from torch import Tensor

from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import GATES, HEAD, NGRAMS, PROJECTION, pooler_file
from router_core.errors import InputError
from router_core.inference.request import Route
from router_core.partition.gates import Gates
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.ngrams import Ngrams
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler, has_weights
from router_core.pooling.projection import Projection

_ROUNDING = 1e-6  # a unanimous vote must reach a minimum confidence of 1


class Selector:
    def __init__(self, bundle: Bundle, device: torch.device, min_confidence: float = 0.0) -> None:
        if not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        self._min_confidence = min_confidence
        self._routing, self._names, self._device = bundle.manifest.routing, bundle.names, device

        def tensors(name: str) -> dict[str, Tensor]:
            return {key: tensor.to(device) for key, tensor in load(bundle.read(name)).items()}

        self.head = RoutingHead(**tensors(HEAD))
        if self.head.votes.shape[1] != len(self._routing.clusters):
            raise bundle.damaged(f"routing.clusters must name the head's {self.head.votes.shape[1]} clusters")
        self._gates = Gates(**tensors(GATES)) if self._routing.added else None
        if self._gates and len(self._gates.biases) != len(self._routing.added):
            raise bundle.damaged(f"routing.added must name its {len(self._gates.biases)} gates")
        self._experts = [*self._routing.clusters, *self._routing.added]
        # A bundle that routes by the encoder has no layer, and never calls its pooler.
        pooler = find_pooler("average" if self._routing.layer is None else self._routing.representation)
        self._pooler = Pooler(pooler, tensors(pooler_file(pooler.name)) if has_weights(pooler) else None)
        self._projection = Projection(**tensors(PROJECTION)) if PROJECTION in bundle.manifest.files else None
        self._ngrams = Ngrams(**load_arrays(bundle.read(NGRAMS))) if NGRAMS in bundle.manifest.files else None
        self.needs_attention = self._pooler.reads_attention

    def pool(self, tokens: TokenBatch, texts: Sequence[str]) -> Tensor:
        """The vectors that choose a cluster. `texts` are the prompts' last user turns."""
        return self._ngrams(self._pooler(tokens), texts) if self._ngrams else self._pooler(tokens)

    def from_states(self, states: TokenStates, text: str) -> Route:
        tokens = TokenBatch.of([states], self._device)
        return self._route(self.pool(tokens, [text]), NoveltyVectors.average(tokens))[0]

    def from_prefill(self, states: Tensor, weights: Tensor | None, span: slice, text: str) -> Route:
        """From one prompt's states [T, d] and, if `needs_attention`, its attention [1, heads, T, T]."""
        received = states.new_zeros(len(states)) if weights is None else weights[0].mean(dim=(0, 1))
        return self.from_states(TokenStates(states[span], received[span]), text)

    def from_encoder(self, vectors: Tensor) -> list[Route]:
        vectors = vectors.to(self._device)
        return self._route(
            self._projection(vectors) if self._projection else vectors, NoveltyVectors.whole(vectors)
        )

    def _route(self, vectors: Tensor, novelty: NoveltyVectors) -> list[Route]:
        decisions = self.head(vectors, novelty)
        if self._gates:
            decisions = self._gates(decisions, self.head.whiten(novelty), len(self._routing.clusters))
        routes = []
        for cluster, confidence, far in zip(
            decisions.cluster.tolist(), decisions.confidence.tolist(), decisions.far.tolist(), strict=True
        ):
            falls_back = far or confidence + _ROUNDING < self._min_confidence
            expert_id = self._routing.fallback if falls_back else self._experts[cluster]
            routes.append(Route(self._names[expert_id], expert_id, confidence, falls_back))
        return routes
