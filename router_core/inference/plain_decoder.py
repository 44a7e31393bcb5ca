"""Generate with the model's own forward pass and cache, for a model that cannot run packed.

Such a cache cannot take in or drop a sequence, so each sequence has its own, and they run one after another.
"""

from collections.abc import Sequence

import torch

from router_core.backbone.model import Backbone
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.generation import Generation
from router_core.inference.request import Delta


class PlainDecoder:
    def __init__(self, backbone: Backbone, bank: AdapterBank) -> None:
        """The `bank` must be attached to the model."""
        self._backbone, self._bank = backbone, bank
        self._caches = True

    @torch.no_grad()
    def step(self, generations: Sequence[Generation]) -> list[Delta]:
        """Generate one token for each. All must have a route."""
        try:
            return [self._advance(generation) for generation in generations]
        finally:
            self._bank.select([], [])

    def _advance(self, generation: Generation) -> Delta:
        assert generation.route is not None
        model, ids = self._backbone.model, generation.job.prompt.ids + generation.tokens
        if len(ids) - 1 == self._backbone.architecture.short_context:
            generation.model_cache = None  # the earlier tokens now get another position encoding too
        new = ids if generation.model_cache is None else ids[-1:]
        self._bank.select([generation.route.expert_id], [len(new)])
        caching = (
            {"cache": generation.model_cache, "use_cache": True} if self._caches else {"use_cache": False}
        )
        output = model(input_ids=torch.tensor([new], device=model.device), logits_to_keep=1, **caching)
        generation.model_cache = getattr(output, "cache", None)
        self._caches = generation.model_cache is not None  # without one, each step reads the whole sequence
        return generation.draw(output.logits[0, -1].float(), self._backbone.prompter.stops)
