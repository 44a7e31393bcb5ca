"""A study's settings. Each section is defined beside the code that it configures."""

from typing import Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from router_core.backbone.config import BackboneConfig
from router_core.data.source import SourceConfig
from router_core.endpoint.config import EndpointConfig
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import ExpertsConfig
from router_core.latency.config import LatencyConfig
from router_core.partition.config import PartitionConfig, RoutingConfig
from router_core.pooling.config import EncoderConfig, FunnelConfig, Representation
from router_core.settings import Seed, Settings, Several, SeveralOrAuto
from router_core.vllm.config import VllmConfig
from tasks.engine.config import ComputeConfig

Until = Literal["partition"]


class StudyConfig(Settings):
    """A whole config file."""

    name: str = Field(default="study", min_length=1)
    """The `run` column in SQL. For a config file, the default is the file's name."""
    seed: Seed = 0
    """Of the splits and of every random choice after them."""
    seeds: Several[Seed] | None = Field(default=None, min_length=1)
    """Of the Funnel, UMAP and K-means, on the same splits. The first gets experts. Default: `seed`."""
    backbone: BackboneConfig
    sources: list[SourceConfig] = Field(min_length=1)
    representations: Several[Representation] = Field(default=list(get_args(Representation)), min_length=1)
    """The ways to turn a prompt into a vector."""
    layers: SeveralOrAuto[NonNegativeInt] | None = None
    """The blocks whose output is pooled, counted from 0, or `auto`. Default: the last of the lower half."""
    funnel: FunnelConfig = FunnelConfig()
    encoder: EncoderConfig = EncoderConfig()
    partition: PartitionConfig = PartitionConfig()
    experts: ExpertsConfig = ExpertsConfig()
    routing: RoutingConfig = RoutingConfig()
    judge: EndpointConfig = EndpointConfig()
    tagger: TaggerConfig = TaggerConfig()
    latency: LatencyConfig = LatencyConfig()
    compute: ComputeConfig = ComputeConfig()
    vllm: VllmConfig = VllmConfig()

    @property
    def routed(self) -> list[Representation]:
        """The representations whose clusters get experts."""
        return self.representations if self.experts.representations is None else self.experts.representations

    @property
    def needs_encoder(self) -> bool:
        """As a representation, or for the targets that train a Funnel or choose a layer."""
        distilled = "funnel" in self.representations and self.funnel.recipe == "distilled"
        choosing = self.layers == "auto" and self.funnel.recipe != "encoder_free"
        return "encoder" in self.representations or distilled or choosing

    def layers_of(self, depth: int) -> list[int]:
        """With `auto`, the candidates: a quarter, half and three quarters of the way up."""
        if self.layers == "auto":
            return sorted({(depth - 1) * quarter // 4 for quarter in (1, 2, 3)})
        return self.layers or [(depth - 1) // 2]

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        names = [source.name for source in self.sources]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"sources: two are named {name!r}. Give each its own `name`.")
            if ":" in name:
                raise ValueError(
                    f"sources: the name {name!r} has a colon, which sample ids keep for themselves."
                )
        for representation in self.experts.representations or ():
            if representation not in self.representations:
                raise ValueError(
                    f"experts.representations has {representation!r}, but representations has only "
                    f"{self.representations}."
                )
        if self.layers == "auto" and self.representations == ["encoder"]:
            raise ValueError("layers is auto, but the encoder, the only representation, has no layer.")
        return self
