"""A study's settings. Each section is defined beside the code that it configures."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from router_core.backbone.config import BackboneConfig
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.data.source import SourceConfig
from router_core.data.units import SplitRule
from router_core.endpoint.config import EndpointConfig
from router_core.evaluation.scorers import BY_FORMAT, SCORERS
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import Baseline, ExpertsConfig
from router_core.extensions import short_name
from router_core.latency.config import LatencyConfig
from router_core.partition.config import PartitionConfig, Reducer, RoutingConfig
from router_core.pooling.config import BUILT_IN_REPRESENTATIONS, EncoderConfig, FunnelConfig, Representation
from router_core.retraining.config import RetrainConfig
from router_core.settings import NameOrReference, Seed, Settings, Several, SeveralOrAuto
from router_core.vllm.config import VllmConfig
from tasks.engine.config import ComputeConfig

Until = Literal["partition"]
_STUDIED = ["average", "attention", "funnel", "encoder"]  # the paper's comparison


class StudyConfig(Settings):
    """A whole config file."""

    name: str = Field(default="study", min_length=1)
    """The `run` column in SQL. For a config file, the default is the file's name."""
    seed: Seed = 0
    """The seed of the splits and of every random choice after them."""
    seeds: Several[Seed] | None = Field(default=None, min_length=1)
    """Seeds for the Funnel, UMAP and clustering, on the same splits. The first gets experts."""
    backbone: BackboneConfig
    sources: list[SourceConfig] = Field(min_length=1)
    """The data: one entry per file, folder or Hub data set."""
    split_rule: SplitRule = "conversations"
    """What shares a split: `conversations` and near-duplicates, or only rows with equal `questions`."""
    representations: Several[Representation] = Field(default=_STUDIED, min_length=1)
    """The ways to turn a prompt into a vector: built-in names, or your own pooler as module:function."""
    layers: SeveralOrAuto[NonNegativeInt] | None = None
    """The blocks whose output is pooled, counted from 0, or `auto`. Default: the middle block."""
    funnel: FunnelConfig = FunnelConfig()
    encoder: EncoderConfig = EncoderConfig()
    partition: PartitionConfig = PartitionConfig()
    experts: ExpertsConfig = ExpertsConfig()
    routing: RoutingConfig = RoutingConfig()
    scorer: Annotated[str, NameOrReference(SCORERS)] | None = None
    """One scorer for all rows: a built-in name, module:function or FILE.py:function. Default: by format."""
    judge: EndpointConfig = EndpointConfig()
    tagger: TaggerConfig = TaggerConfig()
    retrain: RetrainConfig = RetrainConfig()
    latency: LatencyConfig = LatencyConfig()
    compute: ComputeConfig = ComputeConfig()
    vllm: VllmConfig = VllmConfig()

    @property
    def with_experts(self) -> list[Representation]:
        """The representations whose clusters get experts, as the config writes them."""
        return self.representations if self.experts.representations is None else self.experts.representations

    @property
    def routed(self) -> list[str]:
        """The same representations, by the names that they have in SQL."""
        return [short_name(representation) for representation in self.with_experts]

    @property
    def fallback(self) -> str:
        return self.routing.fallback or ("trunk" if self.experts.recipe == "shared" else "base")

    @property
    def resolved_routing(self) -> RoutingConfig:
        distance = self.routing.distance or ("combined" if self.experts.recipe == "shared" else "novelty")
        update = {"fallback": self.fallback, "distance": distance, "turns": self.turns}
        return self.routing.model_copy(update=update)

    @property
    def turns(self) -> int:
        return self.routing.turns or (DEFAULT_TURNS if self.backbone.span == "user" else 1)

    @property
    def distils_encoder(self) -> bool:
        given = self.encoder.distilled
        return self.funnel.recipe == "distilled" if given is None else given

    @property
    def uses_ngrams(self) -> bool:
        return self.experts.recipe == "shared" if self.funnel.ngrams is None else self.funnel.ngrams

    @property
    def fine_clusters(self) -> bool:
        """Whether the default K may exceed the paper's."""
        return False

    @property
    def resolved_funnel(self) -> FunnelConfig:
        if self.funnel.restyle is None and self.experts.recipe == "shared":
            return self.funnel.model_copy(update={"restyle": 0.5})
        return self.funnel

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
                raise ValueError(f"sources: the name {name!r} has a colon, which is reserved for sample ids.")
        own = [short_name(name) for name in self.representations if name not in BUILT_IN_REPRESENTATIONS]
        for name in own:
            if own.count(name) > 1 or name in BUILT_IN_REPRESENTATIONS:
                raise ValueError(f"representations: the name {name!r} is already taken. Rename your pooler.")
        if self.scorer not in (None, BY_FORMAT) and self.judge.available:
            raise ValueError("scorer and judge would both score the answers. Set only one of them.")
        for representation in self.experts.representations or ():
            if representation not in self.representations:
                raise ValueError(
                    f"experts.representations has {representation!r}, but representations has only "
                    f"{self.representations}."
                )
        if self.routing.fallback == "trunk" and self.experts.recipe != "shared":
            raise ValueError("routing.fallback is trunk, but only `experts.recipe: shared` trains one.")
        if self.turns > 1 and self.backbone.span == "all":
            raise ValueError("routing.turns needs `backbone.span: user`. With `all`, every turn is pooled.")
        if self.layers == "auto" and self.representations == ["encoder"]:
            raise ValueError("layers is auto, but the encoder, the only representation, has no layer.")
        return self


def _train_baselines(values: dict[str, Any]) -> list[Baseline]:
    return ["base", "multi_task_equal_compute" if values.get("recipe") == "independent" else "single_adapter"]


class TrainPartitionConfig(PartitionConfig):
    """The `partition` section, with the defaults of `train`."""

    reducer: Several[Reducer] = Field(default=["none"], min_length=1)
    """`none` clusters the L2-normalised vectors themselves. The paper's `umap` can tear a topic in two."""


class TrainExpertsConfig(ExpertsConfig):
    """The `experts` section, with the defaults of `train`."""

    baselines: Several[Baseline] = Field(default_factory=_train_baselines)
    """The systems to compare with."""


class TrainRoutingConfig(RoutingConfig):
    """The `routing` section, with the defaults of `train`."""

    method: Literal["centroid", "head"] = "head"
    """How test questions reach an expert: as in the paper, or as a bundle serves them, fallback included."""


class TrainConfig(StudyConfig):
    """A study's settings with the defaults of `train`: one set of experts, scored as it will be served.

    A `StudyConfig` is accepted in its place. The settings that it leaves unset get these defaults.
    """

    representations: Several[Representation] = Field(default=["funnel"], min_length=1)
    """The ways to turn a prompt into a vector."""
    partition: TrainPartitionConfig = TrainPartitionConfig()
    experts: TrainExpertsConfig = TrainExpertsConfig()
    routing: TrainRoutingConfig = TrainRoutingConfig()

    @property
    def fine_clusters(self) -> bool:
        return self.experts.recipe == "shared"

    @model_validator(mode="before")
    @classmethod
    def _accept_study_settings(cls, values: Any) -> Any:
        if not isinstance(values := _explicit(values), Mapping):
            return values
        values = {key: _explicit(value) for key, value in values.items()}
        experts = values.get("experts")
        routed = experts.get("representations") if isinstance(experts, Mapping) else None
        # A config that only says which representation gets experts chooses it among a study's.
        return {"representations": _STUDIED, **values} if routed else values


def _explicit(value: Any) -> Any:
    """A config object as only the settings that were given."""
    return value.model_dump(exclude_unset=True) if isinstance(value, Settings) else value
