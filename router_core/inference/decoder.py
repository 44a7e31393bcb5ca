"""Generate for many experts in one batch, routing new prompts in the middle of their prefill.

A step concatenates its sequences into one row: whole prompts next to single decoded tokens. Each sequence has
its own KV cache, so it can join or leave the batch between any two steps.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from router_core.backbone.attention import Attention
from router_core.backbone.model import Backbone
from router_core.backbone.states import block_states
from router_core.bundle.folder import Bundle
from router_core.errors import EngineError
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.request import Delta, Finish, GenerationRequest, Route
from router_core.inference.sampling import Sampler
from router_core.inference.selector import Selector


@dataclass(eq=False)
class Generation:
    """The state of a request that is being generated."""

    job: GenerationRequest
    chunk_tokens: int | None = None
    """The most tokens of the prompt to read in one step. Default: all."""
    route: Route | None = field(init=False)
    sampler: Sampler = field(init=False)
    tokens: list[int] = field(default_factory=list)
    past: dict[torch.nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    cached: int = 0
    """The number of tokens in `past`."""
    failure: EngineError | None = None

    def __post_init__(self) -> None:
        self.route, self.sampler = self.job.route, Sampler(self.job)

    @property
    def next_input_ids(self) -> list[int]:
        return self.tokens[-1:] or self.job.prompt.ids[self.cached :][: self.chunk_tokens]


@dataclass
class _Row:
    """The layout of one step."""

    generations: Sequence[Generation]
    lengths: list[int]
    record: bool = False
    weights: dict[Generation, Tensor] = field(default_factory=dict)

    def attend(self, block: torch.nn.Module, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        pieces = (part.split(self.lengths, dim=2) for part in (q, k, v))
        for generation, query, key, value in zip(self.generations, *pieces, strict=True):
            old_key, old_value = generation.past.get(block, (key[:, :, :0], value[:, :, :0]))
            key, value = generation.past[block] = (
                torch.cat([old_key, key], 2),
                torch.cat([old_value, value], 2),
            )
            if self.record and generation.route is None:
                self.weights[generation] = attention.weights(query, key)
            outputs.append(attention(query, key, value))
        return torch.cat(outputs, dim=2).transpose(1, 2)


class Decoder:
    def __init__(self, bundle: Bundle, backbone: Backbone, selector: Selector) -> None:
        self._backbone, self._selector, self._layer = backbone, selector, bundle.manifest.routing.layer
        self._bundle, self._bank = bundle, AdapterBank(bundle, backbone.model.device)
        self._bank.attach(backbone.model)

    @torch.no_grad()
    def step(self, generations: Sequence[Generation]) -> list[Delta]:
        """Generate one token for each, or read one chunk of its prompt.

        Those without a route need a bundle that routes inside the prefill.
        """
        model, unrouted = self._backbone.model, [g for g in generations if g.route is None]
        row = _Row(generations, [len(generation.next_input_ids) for generation in generations])
        positions = [g.cached + place for g in generations for place in range(len(g.next_input_ids))]

        with ExitStack() as cleanup, self._backbone.packed():
            cleanup.callback(self._bank.select, [], [])
            self._select(row)
            if self._layer is not None and unrouted:
                block = self._backbone.blocks[self._layer]
                cleanup.enter_context(block.register_forward_pre_hook(partial(self._before_routing, row)))
                cleanup.enter_context(block.register_forward_hook(partial(self._route, row)))
            logits = model(
                input_ids=torch.tensor(
                    [[t for g in generations for t in g.next_input_ids]], device=model.device
                ),
                position_ids=torch.tensor([positions], device=model.device),
                logits_to_keep=torch.tensor(list(accumulate(row.lengths)), device=model.device) - 1,
                use_cache=False,
                layout=row,
            ).logits[0]

        again = [g for g in unrouted if g.route and not self._bundle.continues_prefill(g.route.expert_id)]
        for generation in again:
            generation.past.clear()
        redone = dict(zip(again, self.step(again), strict=True)) if again else {}
        return [
            redone.get(generation) or self._advance(generation, scores)
            for generation, scores in zip(generations, logits.float().cpu(), strict=True)
        ]

    def _select(self, row: _Row) -> None:
        trunk = self._bundle.trunk_id
        self._bank.select([g.route.expert_id if g.route else trunk for g in row.generations], row.lengths)

    def _before_routing(self, row: _Row, *_: Any) -> None:
        row.record = self._selector.needs_attention

    def _route(self, row: _Row, block: Any, inputs: Any, output: Any) -> None:
        row.record = False
        for generation, states in zip(row.generations, block_states(output).split(row.lengths), strict=True):
            if generation.route is None:
                weights, prompt = row.weights.pop(generation, None), generation.job.prompt
                generation.route = self._selector.from_prefill(states, weights, prompt.turns)
        self._select(row)

    def _advance(self, generation: Generation, logits: Tensor) -> Delta:
        assert generation.route is not None
        generation.cached += len(generation.next_input_ids)
        if generation.cached < len(generation.job.prompt.ids):
            return Delta(generation.route, [], None)
        try:
            token = generation.sampler(logits, generation.tokens)
        except EngineError as error:  # the others in the batch go on
            generation.failure = error
            return Delta(generation.route, [], "stop")
        generation.tokens.append(token)
        finish: Finish | None = None
        if token in self._backbone.prompter.stops:
            finish = "stop"
        elif len(generation.tokens) >= generation.job.max_tokens:
            finish = "length"
        return Delta(generation.route, [token], finish, generation.sampler.logprobs(logits, token))
