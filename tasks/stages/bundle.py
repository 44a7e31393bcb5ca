"""Artifacts to a bundle."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from router_core.backbone.config import BackboneConfig
from router_core.bundle.identity import pin
from router_core.bundle.manifest import FUNNEL, HEAD, REFERENCE, Manifest, Routing
from router_core.bundle.packing import ExpertFolder, write_bundle
from router_core.pooling.config import EncoderConfig, Representation
from storage.artifacts import Artifact
from tasks.stages.pooling.training import WEIGHTS
from tasks.stages.pooling.vectors import Vectors


@dataclass(frozen=True)
class RouterParts:
    """All of a bundle but its experts."""

    backbone: BackboneConfig
    encoder: EncoderConfig
    representation: Representation
    layer: int | None
    head: Artifact
    funnel: Artifact | None

    @classmethod
    def of(cls, backbone: BackboneConfig, encoder: EncoderConfig, vectors: Vectors, head: Artifact) -> Self:
        funnel = vectors.funnel.artifact(head.workspace) if vectors.funnel else None
        return cls(backbone, encoder, vectors.representation, vectors.layer, head, funnel)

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
            head = stack.enter_context(self.head.on_disk())
            files = {name: head / name for name in (HEAD, REFERENCE) if (head / name).exists()}
            if self.funnel:
                files[FUNNEL] = stack.enter_context(self.funnel.on_disk()) / WEIGHTS
            return write_bundle(out, self.backbone, routing, files, experts)
