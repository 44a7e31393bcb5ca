"""Generate for many experts in one batch, routing new prompts in the middle of their prefill.

A sequence can join or leave the batch between any two steps.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from router_core.backbone.model import Backbone
from router_core.experts.replacing import replaced_forwards
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.generation import Cohort, Generation
from router_core.inference.past import Past
from router_core.inference.prefill_routing import PrefillRouter
from router_core.inference.prefix_cache import PrefixCache
from router_core.inference.request import Delta, Route
from router_core.inference.slabs import Slabs
from router_core.inference.step_layout import StepLayout, Stretch
from router_core.inference.weight_copies import MOST_TOKENS, forwards_from_copies

_MOST_WAITING_STEPS = 32  # for a prompt's first token, in a cohort


class Decoder:
    def __init__(
        self, backbone: Backbone, bank: AdapterBank, cache: PrefixCache, router: PrefillRouter | None = None
    ) -> None:
        """The `bank` must be attached to the model."""
        self._backbone, self._bank, self._cache, self._router = backbone, bank, cache, router
        self._slabs, self._faster = Slabs(), forwards_from_copies(backbone.model)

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

        faster = replaced_forwards(self._faster if layout.ends[-1] <= MOST_TOKENS else {})
        with ExitStack() as cleanup, self._backbone.packed(), faster:
            cleanup.callback(self._bank.select, [], [])
            select({})
            if router and unrouted:
                prompts = {g.past: (g.request.prompt, g.request.cache_salt) for g in unrouted}
                cleanup.enter_context(router.watching(layout, prompts, select))
            last_tokens = [end - 1 for end in layout.ends]  # a tensor would go to a split model's first GPU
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
        past, seat, request = generation.past, generation.seat, generation.request
        if generation.route and not past.length:  # the last token must run, for its logits
            generation.past = self._cache.load(
                generation.route.expert_id, request.prompt.ids[:-1], request.cache_salt
            )
            generation.cached_tokens = generation.past.length
        elif generation.tokens and (seat is None or past.length == seat.slab.capacity):
            generation.seat = self._slabs.seat(seat.past(past.length) if seat else past)
            past.parts.clear()
        return Stretch(generation.next_input_ids, generation.past, generation.seat, generation.route is None)

    def _advance(self, generation: Generation, logits: Tensor) -> Delta:
        route, past, prompt = generation.route, generation.past, generation.request.prompt
        assert route is not None
        past.length += len(generation.next_input_ids)
        if past.length < len(prompt.ids):
            return Delta(route, [], None)
        if not generation.tokens:
            self._cache.store(route.expert_id, prompt.ids, generation.request.cache_salt, past.parts)
        return generation.draw(logits, self._backbone.prompter.stops)


class UnpackedDecoder:
    """For a model that cannot run packed. It uses the model's own forward pass and cache.

    Such a cache cannot take in or drop a sequence, and not every model can ignore padding. So prompts that
    arrive together for one expert, and have about the same length, run in lockstep as a `Cohort`. The longer
    ones read their last tokens one by one, while the shorter ones already answer.
    """

    def __init__(self, backbone: Backbone, bank: AdapterBank) -> None:
        """The `bank` must be attached to the model."""
        self._backbone, self._bank = backbone, bank
        self._caches = True

    @torch.no_grad()
    def step(self, generations: Sequence[Generation]) -> list[Delta]:
        """Generate one token for each, or read more of its prompt. All must have a route."""
        logits: dict[Cohort, Tensor] = {}
        deltas = []
        _form_cohorts(generations)
        with ExitStack() as cleanup:
            cleanup.callback(self._bank.select, [], [])
            for generation in generations:
                assert generation.route and generation.cohort
                cohort, row = generation.cohort
                if cohort not in logits:
                    logits[cohort] = self._advance(cohort)
                generation.past.length = cohort.length
                if cohort.length < generation.length:
                    deltas.append(Delta(generation.route, [], None))
                else:
                    deltas.append(generation.draw(logits[cohort][row], self._backbone.prompter.stops))
        return deltas

    def _advance(self, cohort: Cohort) -> Tensor:
        """Read one more token of each row, and return the logits [rows, vocabulary]."""
        model, cache, cohort.cache = self._backbone.model, cohort.cache, None  # a failure would spoil it
        if cohort.length == self._backbone.architecture.short_context:
            cache = None  # the earlier tokens now get another position encoding too
        start, stop = 0 if cache is None else cohort.length, cohort.length + 1
        # A row that has ended gets any token.
        ids = [(prompt + reply + [0] * stop)[start:stop] for prompt, reply in cohort.rows]
        self._bank.select([cohort.expert_id], [stop - start])
        caching = {"cache": cache, "use_cache": True} if self._caches else {"use_cache": False}
        output = model(input_ids=torch.tensor(ids, device=model.device), logits_to_keep=1, **caching)
        cohort.cache, cohort.length = getattr(output, "cache", None), stop
        self._caches = cohort.cache is not None  # without one, each step reads the whole sequence
        return output.logits[:, -1].float()


def _form_cohorts(generations: Sequence[Generation]) -> None:
    """Give one to each generation that has none, or whose cohort went on without it."""
    newest: dict[str, Cohort] = {}
    for generation in sorted(generations, key=lambda generation: generation.length):
        if generation.cohort and generation.cohort[0].length < generation.length:
            continue
        assert generation.route
        expert, request = generation.route.expert_id, generation.request
        cohort = newest.get(expert)
        if cohort is None or generation.length - cohort.length > min(_MOST_WAITING_STEPS, request.max_tokens):
            cohort = newest[expert] = Cohort(expert, generation.length - 1)
        generation.cohort = cohort, len(cohort.rows)
        cohort.rows.append((request.prompt.ids, generation.tokens))


def make_decoder(
    backbone: Backbone, bank: AdapterBank, cache: PrefixCache, router: PrefillRouter | None = None
) -> Decoder | UnpackedDecoder:
    return Decoder(backbone, bank, cache, router) if backbone.packs else UnpackedDecoder(backbone, bank)
