"""Generate for many experts in one batch, routing new prompts in the middle of their prefill.

A sequence can join or leave the batch between any two steps.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from router_core.backbone.model import Backbone
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.generation import Generation
from router_core.inference.past import Past
from router_core.inference.prefill_routing import PrefillRouter
from router_core.inference.prefix_cache import PrefixCache
from router_core.inference.request import Delta, Route
from router_core.inference.slabs import Slabs
from router_core.inference.step_layout import StepLayout, Stretch


class Decoder:
    def __init__(
        self, backbone: Backbone, bank: AdapterBank, cache: PrefixCache, router: PrefillRouter | None = None
    ) -> None:
        """The `bank` must be attached to the model."""
        self._backbone, self._bank, self._cache, self._router = backbone, bank, cache, router
        self._slabs = Slabs()

    @torch.no_grad()
    def step(self, generations: Sequence[Generation]) -> list[Delta]:
        """Generate one token for each, or read one chunk of its prompt.

        Those without a route need the `router`.
        """
        model, router = self._backbone.model, self._router
        layout = StepLayout([*map(self._stretch, generations)], model.device)
        unrouted = [generation for generation in generations if generation.route is None]

        def select(routes: dict[Past, Route]) -> None:
            for generation in unrouted:
                generation.route = routes.get(generation.past)
            trunk = router.bundle.trunk_id if router else None
            self._bank.select([g.route.expert_id if g.route else trunk for g in generations], layout.lengths)

        with ExitStack() as cleanup, self._backbone.packed():
            cleanup.callback(self._bank.select, [], [])
            select({})
            if router and unrouted:
                prompts = {generation.past: generation.job.prompt for generation in unrouted}
                cleanup.enter_context(router.watching(layout, prompts, select))
            last_tokens = torch.tensor(layout.ends, device=model.device) - 1
            logits = model(**layout.model_inputs(), logits_to_keep=last_tokens).logits[0]

        again = [
            g
            for g in unrouted
            if router and g.route and not router.bundle.continues_prefill(g.route.expert_id)
        ]
        for generation in again:
            generation.past = Past()
        redone = dict(zip(again, self.step(again), strict=True)) if again else {}
        return [
            redone.get(generation) or self._advance(generation, scores)
            for generation, scores in zip(generations, logits.float(), strict=True)
        ]

    def _stretch(self, generation: Generation) -> Stretch:
        past, seat = generation.past, generation.seat
        if generation.route and not past.length:  # the last token must run, for its logits
            generation.past = self._cache.load(generation.route.expert_id, generation.job.prompt.ids[:-1])
            generation.cached_tokens = generation.past.length
        elif generation.tokens and (seat is None or past.length == seat.slab.capacity):
            generation.seat = self._slabs.seat(seat.past(past.length) if seat else past)
            past.parts.clear()
        return Stretch(generation.next_input_ids, generation.past, generation.seat, generation.route is None)

    def _advance(self, generation: Generation, logits: Tensor) -> Delta:
        route, past, prompt = generation.route, generation.past, generation.job.prompt
        assert route is not None
        past.length += len(generation.next_input_ids)
        if past.length < len(prompt.ids):
            return Delta(route, [], None)
        if not generation.tokens:
            self._cache.store(route.expert_id, prompt.ids, past.parts)
        return generation.draw(logits, self._backbone.prompter.stops)
