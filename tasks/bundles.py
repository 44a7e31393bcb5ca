"""Artifacts to a bundle."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from router_core.backbone.config import BackboneConfig
from router_core.pooling.config import EncoderConfig, Representation
from router_core.serving.bundle import HEAD, Manifest, Routing
from router_core.serving.identity import pin
from router_core.serving.packaging import ExpertFolder, write_bundle
from storage.artifacts import Artifact
from tasks.funnel import WEIGHTS


@dataclass(frozen=True)
class RouterParts:
    """All of a bundle but its experts."""

    backbone: BackboneConfig
    encoder: EncoderConfig
    representation: Representation
    layer: int | None
    head: Artifact
    funnel: Artifact | None

    def write(
        self, out: Path, experts: Sequence[ExpertFolder], clusters: list[str], fallback: str
    ) -> Manifest:
        routing = Routing(
            representation=self.representation,
            layer=self.layer,
            encoder=pin(self.encoder) if self.layer is None else None,
            head="neighbors",
            clusters=clusters,
            fallback=fallback,
        )
        with ExitStack() as stack:
            head = stack.enter_context(self.head.on_disk()) / HEAD
            funnel = stack.enter_context(self.funnel.on_disk()) / WEIGHTS if self.funnel else None
            return write_bundle(out, self.backbone, routing, head, funnel, experts)
