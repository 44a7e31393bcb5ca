"""The models in this process, which successive bundles on the same base model share."""

import threading
from dataclasses import replace
from typing import Any

from router_core.backbone.config import BackboneConfig, Quantization
from router_core.backbone.model import Backbone, load_backbone
from router_core.backbone.prompts import Prompter
from router_core.backbone.template import Template
from router_core.pooling.config import EncoderConfig
from router_core.pooling.encoder import load_encoder


class Models:
    """The caller must ask only for one base model, on one device and in one dtype."""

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
