"""Route from the states of a running forward pass, and from the cached states of the tokens before."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from router_core.backbone.blocks import StopForward, block_states
from router_core.backbone.model import Backbone
from router_core.backbone.prompts import Prompt
from router_core.bundle.folder import Bundle
from router_core.inference.past import Past
from router_core.inference.prefix_cache import PrefixCache, is_mostly_known
from router_core.inference.request import Route
from router_core.inference.selector import Selector
from router_core.inference.step_layout import StepLayout, Stretch

_ROUTER = None  # the owner of the router's pages; an expert's are owned by its id


class PrefillRouter:
    """The caller must select the trunk's adapter for the prompts, if the bundle has one."""

    def __init__(
        self, bundle: Bundle, backbone: Backbone, selector: Selector, layer: int, cache: PrefixCache
    ) -> None:
        self.bundle, self._backbone, self._selector, self._cache = bundle, backbone, selector, cache
        self._block = backbone.blocks[layer]

    def knows_most_of(self, prompt: Prompt, salt: str) -> bool:
        return is_mostly_known(self._cache.known(_ROUTER, prompt.ids[:-1], salt), prompt.ids)

    @torch.no_grad()
    def route(self, prompt: Prompt, salt: str) -> Route:
        """Run only the blocks up to the routing layer, and only on the tokens that are not cached."""
        past, routes = self._cache.load(_ROUTER, prompt.ids[:-1], salt), []
        stretch = Stretch(prompt.ids[past.length :], past, keeps_queries=True)
        layout = StepLayout([stretch], self._backbone.model.device)

        def stop(found: dict[Past, Route]) -> None:
            routes.append(found[past])
            raise StopForward

        with (
            self.watching(layout, {past: (prompt, salt)}, stop),
            self._backbone.packed(),
            suppress(StopForward),
        ):
            self._backbone.model(**layout.model_inputs())
        return routes[0]

    @contextmanager
    def watching(
        self,
        layout: StepLayout,
        prompts: Mapping[Past, tuple[Prompt, str]],
        report: Callable[[dict[Past, Route]], None],
    ) -> Iterator[None]:
        """Each prompt comes with its cache salt. `report` gets the routes right after the routing layer."""

        def before(*_: Any) -> None:
            layout.record = self._selector.needs_attention

        def after(block: Any, inputs: Any, output: Any) -> None:
            layout.record, routes = False, {}
            for stretch, new in zip(
                layout.stretches, block_states(output).split(layout.lengths), strict=True
            ):
                if (past := stretch.past) in prompts:
                    prompt, salt = prompts[past]
                    states = past.extend("states", new)
                    routes[past] = self._selector.from_prefill(
                        states, layout.received.get(past), prompt.turns
                    )
                    self._cache.store(_ROUTER, prompt.ids, salt, past.parts)
                    past.parts.pop("states")
                    past.parts.pop("q", None)
            report(routes)

        with self._block.register_forward_pre_hook(before), self._block.register_forward_hook(after):
            yield
