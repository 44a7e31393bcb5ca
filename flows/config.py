"""A run's settings. Each section is defined beside the code that it configures.

A config holds what the user gave. `resolve` fills in the rest from `flows.defaults`, before planning starts.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, GetJsonSchemaHandler, NonNegativeInt, model_validator

from flows.defaults import TRAIN, Preset, combine
from router_core.backbone.config import BackboneConfig
from router_core.data.follow_ups import DEFAULT_TURNS
from router_core.data.source import SourceConfig
from router_core.endpoint.config import EndpointConfig
from router_core.evaluation.scorers import SCORERS
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import LOOKUP, ExpertsConfig
from router_core.extensions import short_name
from router_core.latency.config import LatencyConfig
from router_core.partition.config import PartitionConfig, RoutingConfig
from router_core.pooling.config import BUILT_IN_REPRESENTATIONS, EncoderConfig, FunnelConfig, Representation
from router_core.retraining.config import RetrainConfig
from router_core.settings import NameOrReference, Seed, Settings, Several, SeveralOrAuto
from router_core.vllm.config import VllmConfig
from tasks.engine.config import ComputeConfig

Until = Literal["partition"]
_STUDIED = ["average", "attention", "funnel", "encoder"]  # the paper's comparison
_REMOVED = (
    *("split_rule", "experts.other_rows", "experts.names", "routing.distance", "funnel.restyle"),
    "retrain.min_growth",
)


class StudyConfig(Settings):
    """A whole config file."""

    preset: ClassVar[Preset] = Preset({})

    name: str = Field(default="study", min_length=1)
    """The `run` column in SQL. For a config file, the default is the file's name."""
    seed: Seed = 0
    """The seed of the splits and of every random choice after them."""
    seeds: Several[Seed] | None = Field(default=None, min_length=1)
    """Seeds for the Funnel, UMAP and clustering, on the same splits. The first gets experts."""
    backbone: BackboneConfig
    sources: list[SourceConfig] = Field(min_length=1)
    """The data: one entry per file, folder or Hub data set."""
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
    """One scorer for all rows: a built-in name, module:function or FILE.py:function.

    Default: chosen from each source's gold answers.
    """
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
    def has_trunk(self) -> bool:
        return self.experts.recipe == "shared"

    @property
    def turns(self) -> int:
        return self.routing.turns or (DEFAULT_TURNS if self.backbone.span == "user" else 1)

    def given(self, key: str) -> bool:
        """Whether this dotted key has a value that was set, and is not just the default."""
        *section, name = key.split(".")
        owner = getattr(self, section[0]) if section else self
        return name in owner.model_fields_set and getattr(owner, name) is not None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values for these dotted keys. They are not checked."""
        config = self
        for key, value in changes.items():
            name, _, inner = key.partition(".")
            if inner:
                value = getattr(config, name).model_copy(update={inner: value})
            config = config.model_copy(update={name: value})
        return config

    def resolve(self) -> Self:
        """The config with the presets' values for the settings that were not given."""
        defaults = {
            "routing.turns": self.turns,
            "encoder.distilled": self.funnel.recipe == "distilled",
            **self.presets.settings,
        }
        if self.funnel.recipe == "paper":  # it has no targets for n-grams to learn
            defaults["funnel.ngrams"] = False
        if self.experts.representations:  # they are chosen among a study's
            defaults.pop("representations", None)
        return self.changed({key: value for key, value in defaults.items() if not self.given(key)})

    @property
    def presets(self) -> Preset:
        return combine(self.preset, self.has_trunk)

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
        if self.scorer and self.judge.available:
            raise ValueError("scorer and judge would both score the answers. Set only one of them.")
        for representation in self.experts.representations or ():
            if representation not in self.representations:
                raise ValueError(
                    f"experts.representations has {representation!r}, but representations has only "
                    f"{self.representations}."
                )
        if self.routing.fallback == "trunk" and not self.has_trunk:
            raise ValueError("routing.fallback is trunk, but only `experts.recipe: shared` trains one.")
        if self.backbone.chat_format != "model":
            raise ValueError("backbone.chat_format is not a setting. Leave it out.")
        if self.turns > 1 and self.backbone.span == "all":
            raise ValueError("routing.turns needs `backbone.span: user`. With `all`, every turn is pooled.")
        if self.layers == "auto" and self.representations == ["encoder"]:
            raise ValueError("layers is auto, but the encoder, the only representation, has no layer.")
        return self


class TrainConfig(StudyConfig):
    """A study's settings with the defaults of `train`: one set of experts, scored as it will be served.

    A `StudyConfig` is accepted in its place. The settings that it leaves unset get these defaults.
    """

    preset = TRAIN

    def resolve(self) -> Self:
        """A bundle is recommended only if it beats `lookup`, which needs no model."""
        config = super().resolve()
        return config.changed({"experts.baselines": [*dict.fromkeys([*config.experts.baselines, LOOKUP])]})

    @model_validator(mode="before")
    @classmethod
    def _accept_a_study(cls, values: Any) -> Any:
        return values.model_dump(exclude_unset=True) if isinstance(values, StudyConfig) else values

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """A form in the Prefect UI sends each default that it shows, so it must show the preset's."""
        schema = handler(core)
        for key, value in cls.preset.settings.items():
            *section, name = key.split(".")
            owner = schema
            if section:
                owner = handler.resolve_ref_schema(schema)["properties"][section[0]]
                owner["default"][name] = value
            handler.resolve_ref_schema(owner)["properties"][name]["default"] = value
        return schema


def recorded_config(values: Mapping[str, Any]) -> StudyConfig:
    """The config in the record of a run, which any release may have written."""
    kept = deepcopy(dict(values))
    for key in _REMOVED:
        *section, name = key.split(".")
        (kept.get(section[0], {}) if section else kept).pop(name, None)
    if kept.get("scorer") == "by_format":
        kept["scorer"] = None
    # The first release recorded none of these, and had only these values.
    kept["experts"].setdefault("recipe", "independent")
    kept["backbone"].setdefault("max_cut_rows", 1)
    chat_format = kept["backbone"].pop("chat_format", "plain")
    return StudyConfig.parse(kept).changed({"backbone.chat_format": chat_format})
