"""A bundle loaded together with its base model. Both the Python API and the server run on this."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch

from router_core.backbone.config import BackboneConfig, Quantization
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.prompts import Prompt, Prompter
from router_core.backbone.states import read_states
from router_core.backbone.template import Template
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import base_config, encoder_config
from router_core.inference.adapter_bank import AdapterBank
from router_core.inference.decoder import Decoder, UnpackedDecoder, make_decoder
from router_core.inference.generation import Generation, has_room
from router_core.inference.prefill_routing import PrefillRouter
from router_core.inference.prefix_cache import SHORT_PROMPT, PrefixCache
from router_core.inference.request import Delta, GenerationRequest, Route
from router_core.inference.selector import Selector
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import encode, load_encoder


class Models:
    """The models in this process, which successive bundles share.

    The caller must ask only for one base model, on one device and in one dtype.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held by a forward pass, which registers hooks, and by loading, which sets torch's default dtype."""
        self._backbones: dict[Quantization, Backbone] = {}
        self._encoders: dict[EncoderConfig, Any] = {}

    def backbone(self, config: BackboneConfig, template: Template, blocks: int | None) -> Backbone:
        """As `load_backbone`, but it may have more than `blocks`."""
        known = self._backbones.get(config.quantization)
        if known and len(known.blocks) >= (blocks or 0):
            return replace(known, config=config, prompter=Prompter(config, known.architecture, template))
        with self.lock:
            self._backbones[config.quantization] = load_backbone(config, template, blocks)
        return self._backbones[config.quantization]

    def encoder(self, config: EncoderConfig) -> Any:
        if config not in self._encoders:
            with self.lock:
                self._encoders = {config: load_encoder(config)}
        return self._encoders[config]


class LoadedBundle:
    def __init__(
        self,
        bundle: Bundle,
        model: str | None = None,
        device: str = "auto",
        dtype: str = "auto",
        min_confidence: float = 0.0,
        cache_mb: float = 0,
        generates: bool = True,
        quantization: Quantization | None = None,
        models: Models | None = None,
    ) -> None:
        """Unless it `generates`, the blocks above the routing layer are not loaded.

        Quantising shifts the states, so the router always runs as it was trained. If `quantization` differs
        from that, the router gets its own copy of the lower blocks.

        Bundles with the same base model can share their `models`.
        """
        manifest, layer = bundle.manifest, bundle.manifest.routing.layer
        self.bundle, self._generates, models = bundle, generates, models or Models()
        trained, template = base_config(manifest, model, device, dtype), manifest.prompting.template
        served = trained.parse(trained.model_dump() | {"quantization": quantization or trained.quantization})
        lower = 0 if layer is None else layer + 1
        self.backbone = models.backbone(
            served if generates else trained, template, None if generates else lower
        )
        apart = generates and served != trained and layer is not None
        self._reader = models.backbone(trained, template, lower) if apart else self.backbone
        self._in_prefill = bundle.single_prefill and self.backbone.packs and not apart
        self.selector = Selector(bundle, self.backbone.model.device, min_confidence)
        pinned = manifest.routing.encoder
        self._encoder = models.encoder(encoder_config(pinned, device, dtype)) if pinned else None
        self._trunk: AdapterBank | None = None
        if bundle.trunk_id and not pinned:
            self._trunk = AdapterBank(bundle, self.backbone.model.device, bundle.trunk_id, lower)
            self._trunk.select([bundle.trunk_id], [])
        self._cache = PrefixCache(cache_mb)
        self._router: PrefillRouter | None = None
        if layer is not None and self._reader.packs:
            self._router = PrefillRouter(bundle, self._reader, self.selector, layer, self._cache)
        self._lock, self._hooks = models.lock, ExitStack()

    @cached_property
    def decoder(self) -> Decoder | UnpackedDecoder:
        """Created on first use, because it loads the adapters and routing alone does not need them."""
        bank = AdapterBank(self.bundle, self.backbone.model.device)
        with self._lock:
            for hook in bank.attach(self.backbone.model):
                self._hooks.enter_context(hook)
        return make_decoder(self.backbone, bank, self._cache, self._router)

    def close(self) -> None:
        """Take the adapters off the model, which would otherwise keep them in memory."""
        with self._lock:
            self._hooks.close()

    def route(self, prompts: Sequence[Prompt]) -> list[Route]:
        """Route in a separate forward pass, with no adapter but the trunk."""
        layer = self.bundle.manifest.routing.layer
        turns = [turn for prompt in prompts for turn in prompt.by_turn()]
        texts, ends = [turn.text for turn in turns], accumulate(len(prompt.turns) for prompt in prompts)
        rows = [slice(*pair) for pair in pairwise([0, *ends])]
        with self._lock:
            if layer is None:
                vectors = self.encode(texts)
                return [self.selector.from_encoder(vectors[own], texts[own]) for own in rows]
            with self._with_trunk():
                states = read_states(self._reader, turns, [layer], attention=self.selector.needs_attention)
            pairs = zip(rows, prompts, strict=True)
            return [self.selector.from_states(states[layer][own], prompt.turns) for own, prompt in pairs]

    def route_cached(self, prompt: Prompt, cache_salt: str = "") -> Route:
        """As `route`, but it reads and fills the prefix cache."""
        if self._router is None:
            return self.route([prompt])[0]
        with self._lock, self._with_trunk():
            return self._router.route(prompt, cache_salt)

    def encode(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.from_numpy(encode(self._encoder, texts, batch_size=32))

    def step(self, generations: Sequence[Generation]) -> list[Delta]:
        """Generate one token for each, after routing those that have no route yet."""
        with self._lock:
            for generation in generations:  # with a route, it can start from its expert's cache
                prompt, salt = generation.request.prompt, generation.request.cache_salt
                if generation.route is None and self._routes_first(prompt, salt):
                    generation.route = self.route_cached(prompt, salt)
            unrouted = [generation for generation in generations if generation.route is None]
            if unrouted and not self._in_prefill:
                for generation, route in zip(
                    unrouted, self.route([g.request.prompt for g in unrouted]), strict=True
                ):
                    generation.route = route
            return self.decoder.step(generations)

    def probe(self) -> None:
        """Use the device as little as a request can."""
        prompt = self.backbone.prompter.chat([], "Hello", [])
        if self._generates:
            self.step([Generation(GenerationRequest(prompt, 1))])
        else:
            self.route([prompt])

    def has_room(self, batch: Sequence[Generation]) -> bool:
        return has_room(batch, self.backbone.config.batch_tokens)

    def _routes_first(self, prompt: Prompt, salt: str) -> bool:
        if self._router is None:
            return False
        if self._in_prefill:
            return self._router.knows_most_of(prompt, salt)
        return self._cache.budget > 0 and len(prompt.ids) >= SHORT_PROMPT

    @contextmanager
    def _with_trunk(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for hook in self._trunk.attach(self._reader.model) if self._trunk else ():
                hooks.enter_context(hook)
            yield
