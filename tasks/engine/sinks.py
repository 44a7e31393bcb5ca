"""Earlier releases ignored attention sinks (as in gpt-oss) in hidden states and in training.

A higher `version` would rebuild every model's results, so only the keys of models with sinks change.
"""

from functools import cache
from typing import Any

from router_core.backbone.architecture import skeleton
from router_core.backbone.config import BackboneConfig
from router_core.errors import InputError
from tasks.engine.keys import Keyed


class KeyedBySinks(Keyed):
    backbone: BackboneConfig

    def key_marks(self) -> dict[str, Any]:
        try:
            sinks = self.backbone.revision is not None and _has_sinks(self.backbone)
        except InputError:  # only `plan` goes on without the model, and it then looks up no key
            sinks = False
        return {"attention_sinks": True} if sinks else {}


@cache
def _has_sinks(backbone: BackboneConfig) -> bool:
    return any(name.endswith(".sinks") for name, _ in skeleton(backbone).named_parameters())
