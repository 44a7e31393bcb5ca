"""From a prompt's states to its route: pooling, then the head."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from safetensors.numpy import load as load_arrays
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional as F

from router_core.backbone.attention import Received
from router_core.backbone.prompts import UserTurn
from router_core.backbone.tokens import TokenBatch, TokenStates
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import FINDER, GATES, HEAD, NGRAMS, PROJECTION, pooler_file
from router_core.data.follow_ups import turn_shares
from router_core.errors import InputError
from router_core.inference.request import Route
from router_core.partition.gates import Gates
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.finder import VIEWS, Finder, Question, find_questions, question_shares
from router_core.pooling.mixing import mix_turns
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
        self._voted = list(dict.fromkeys(self._routing.clusters))
        self._experts = [*self._voted, *self._routing.added]
        if len(self._voted) < len(self._routing.clusters):  # merged clusters add up their votes
            owners = torch.tensor([self._voted.index(i) for i in self._routing.clusters], device=device)
            self.head = replace(self.head, votes=self.head.votes @ F.one_hot(owners).float())
        # A bundle that routes by the encoder has no layer, and never calls its pooler.
        pooler = find_pooler("average" if self._routing.layer is None else self._routing.representation)
        self._pooler = Pooler(pooler, tensors(pooler_file(pooler.name)) if has_weights(pooler) else None)
        self._projection = Projection(**tensors(PROJECTION)) if PROJECTION in bundle.manifest.files else None
        self._ngrams = Ngrams(**load_arrays(bundle.read(NGRAMS))) if NGRAMS in bundle.manifest.files else None
        self._finder = Finder.from_bytes(bundle.read(FINDER)) if FINDER in bundle.manifest.files else None
        if self._finder and self._finder.weight.shape[1] != VIEWS:
            raise bundle.damaged(f"{FINDER} must have {VIEWS} columns of weights")
        self.needs_attention = self._pooler.reads_attention

    def pool(self, tokens: TokenBatch, texts: Sequence[str]) -> Tensor:
        """One vector for each of these turns of a user."""
        return self._ngrams(self._pooler(tokens), texts) if self._ngrams else self._pooler(tokens)

    def questions(self, states: Sequence[TokenStates], turns: Sequence[UserTurn]) -> list[Question]:
        return find_questions(self._finder, states, turns)

    def from_states(self, states: Sequence[TokenStates], turns: Sequence[UserTurn]) -> Route:
        """From the states of each of a prompt's `turns`."""
        questions, on_chats = self.questions(states, turns), self._routing.trained_on_chats
        shares = (
            question_shares(questions, on_chats) if self._finder else self._shares([t.text for t in turns])
        )
        tokens = TokenBatch.of([questions[turn].states for turn in shares], self._device)
        vectors = self.pool(tokens, [questions[turn].text for turn in shares])
        # A head that was fitted on chats is used to earlier turns.
        shifted = [questions[turn].after_text or (turn > 0 and not on_chats) for turn in shares]
        novelty = replace(NoveltyVectors.average(tokens), shifted=torch.tensor(shifted, device=self._device))
        return self._route(vectors, novelty, shares)

    def from_prefill(self, states: Tensor, received: Received | None, turns: Sequence[UserTurn]) -> Route:
        """From one prompt's states [T, d] and, if `needs_attention`, the attention that they receive."""

        def tokens(span: slice, queries: int) -> TokenStates:
            own = states[span]
            return TokenStates(own, received(span, queries) if received else own.new_zeros(len(own)))

        # As in `Prompt.by_turn`, an earlier turn gets no attention from the tokens after it.
        earlier = [tokens(turn.span, turn.span.stop) for turn in turns[:-1]]
        return self.from_states([*earlier, tokens(turns[-1].span, len(states))], turns)

    def from_encoder(self, vectors: Tensor, texts: Sequence[str]) -> Route:
        """From the encoder's vector and the text of each of a prompt's `turns`."""
        shares = self._shares(texts)
        vectors = vectors[[*shares]].to(self._device)
        projected = self._projection(vectors) if self._projection else vectors
        return self._route(projected, NoveltyVectors.whole(vectors), shares)

    def _shares(self, texts: Sequence[str]) -> dict[int, float]:
        # If the training rows had follow-ups, the n-grams know those just as well as any question.
        if self._ngrams and len(texts) > 1 and not self._routing.trained_on_chats:
            return turn_shares(texts, self._ngrams.familiarity(texts))
        return turn_shares(texts)

    def _route(self, vectors: Tensor, novelty: NoveltyVectors, shares: dict[int, float]) -> Route:
        """The turns' mix chooses the cluster. The leading turn alone faces the fallback and the gates."""
        leading = novelty[:1]
        mixed = mix_turns(vectors, shares.values())[None] if len(shares) > 1 else vectors
        decisions = self.head(mixed, leading, vectors[:1])
        if self._gates:
            whitened, limit = self.head.whiten(leading), float(self.head.threshold)
            decisions = self._gates(decisions, whitened, len(self._voted), limit)
        confidence, chosen = float(decisions.confidence), self._experts[int(decisions.cluster)]
        unsure = bool(decisions.far) or confidence + _ROUNDING < self._min_confidence
        falls_back = unsure or chosen in self._routing.dropped
        expert_id = self._routing.fallback if falls_back else chosen
        return Route(self._names[expert_id], expert_id, confidence, falls_back, float(decisions.distance))
