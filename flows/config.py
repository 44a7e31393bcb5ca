"""A study's settings. Each section is defined beside the code that it configures."""

from typing import Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from router_core.backbone.config import BackboneConfig
from router_core.data.source import SourceConfig
from router_core.endpoint.config import EndpointConfig
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import ExpertsConfig
from router_core.partition.config import PartitionConfig, RoutingConfig
from router_core.pooling.config import EncoderConfig, FunnelConfig, Representation
from router_core.serving.config import LatencyConfig, VllmConfig
from router_core.settings import Settings, Several
from tasks.config import ComputeConfig

Until = Literal["partition"]


class StudyConfig(Settings):
    """A whole config file."""

    name: str = Field(default="study", min_length=1)
    """The `run` column in SQL. For a config file, the default is the file's name."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Of the splits and of every random choice after them."""
    backbone: BackboneConfig
    sources: list[SourceConfig] = Field(min_length=1)
    representations: Several[Representation] = Field(default=list(get_args(Representation)), min_length=1)
    """The ways to turn a prompt into a vector."""
    layers: Several[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The blocks whose output is pooled, counted from 0. Default: the last of the model's lower half."""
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
        return self
