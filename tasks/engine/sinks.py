"""Earlier releases ignored attention sinks (as in gpt-oss) in hidden states and in training.

A higher `version` would rebuild every model's results, so only the keys of models with sinks change.
"""

from functools import cache
from typing import Any

from router_core.backbone.architecture import skeleton
from router_core.backbone.config import BackboneConfig
from router_core.errors import InputError
from storage.artifacts import Artifact
from tasks.engine.keys import Keyed

_MARK = "attention_sinks"


class KeyedBySinks(Keyed):
    backbone: BackboneConfig

    def key_marks(self) -> dict[str, Any]:
        try:
            sinks = self.backbone.revision is not None and _has_sinks(self.backbone)
        except InputError:  # only `plan` goes on without the model, and it then looks up no key
            sinks = False
        return {_MARK: True} if sinks else {}


def check_trained_with_sinks(adapter: Artifact, backbone: BackboneConfig) -> None:
    """A run's record may name an adapter whose key no step has any more."""
    if _MARK not in adapter.manifest() and _has_sinks(backbone):
        raise InputError(
            f"{adapter.name} was trained by an earlier release, which ignored the attention sinks of "
            f"{backbone.model}, so its answers would be wrong. Run the study again to retrain it."
        )


@cache
def _has_sinks(backbone: BackboneConfig) -> bool:
    return any(name.endswith(".sinks") for name, _ in skeleton(backbone).named_parameters())
