"""From a config to a plan, in four steps: resolve the defaults, load the data and the models' configs, check
them, and fill in what depends on them. No weights are loaded, so a bad setting stops a run before heavy work.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from prefect.runtime import deployment

from flows.config import StudyConfig, Until
from flows.planning import checks
from flows.planning.chats import check_chats, fitted_prompter, without_long_answers
from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import ModelConfig
from router_core.backbone.gpus import gpus_taken
from router_core.backbone.quantization import check_quantization
from router_core.backbone.resolve import resolve_model
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger
from router_core.data.follow_ups import earlier_turns
from router_core.data.sample import SPLITS, StudySample
from router_core.endpoint.config import EndpointConfig
from router_core.errors import InputError, error_context
from router_core.evaluation.automatic import ScorerChoice
from router_core.evaluation.judge import is_judged
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.taxonomy import TaggerConfig
from router_core.experts.config import default_batch_size
from router_core.experts.examples import training_items
from router_core.extensions import Extension
from router_core.partition.config import DEFAULT_K, PartitionConfig
from router_core.pooling.poolers import find_pooler, has_weights
from router_core.vllm.gpus import on_enough_gpus
from router_core.vllm.process import find_vllm
from tasks.engine.workers import check_compute
from tasks.stages.data.omissions import Omissions
from tasks.stages.data.samples import Samples
from tasks.stages.evaluation.evaluator import Evaluator
from tasks.stages.experts.budget import LoraTraining
from tasks.stages.pooling.finder import BundleFinder
from tasks.stages.trunk import BundleTrunk

logger = logging.getLogger(__name__)

Configured = TypeVar("Configured", bound=EndpointConfig)


@dataclass(frozen=True)
class Plan:
    """A study that is ready to run."""

    config: StudyConfig
    """Resolved, and with exact model revisions, dtypes and token limits."""
    until: Until | None
    samples: Samples
    train_rows: int
    layers: list[int]
    """For `auto`, the candidates."""
    ks: list[int]
    """For `auto`, the candidates."""
    categories: list[str] | None
    """The topics to tag with. None if no row needs a tag."""
    judge: EndpointConfig | None
    """None if no answer is judged."""
    validation_rows: int
    train_examples: int
    """What batches are made of. A conversation is one example."""
    turns: int = 1
    """1 if no row has an earlier turn of the user, so that the setting is then in no cache key."""
    structured: bool = False
    """Whether a built-in scorer reads any answer as a sum or a structure."""
    given_trunk: BundleTrunk | None = None
    """For `add-expert`: the trunk of the bundle that it extends."""
    given_finder: BundleFinder | None = None
    seconds: float | None = None
    """For `train --time`: the most time to spend."""

    @property
    def training(self) -> LoraTraining:
        config, trunk_k = self.config, None
        if config.has_trunk and config.partition.k == "auto":
            trunk_k = config.partition.default_k(self.train_rows, config.presets.largest_k)
        elif config.has_trunk:
            trunk_k = min(self.ks)
        return LoraTraining(
            samples=self.samples,
            backbone=config.backbone,
            config=config.experts,
            layers=self.layers,
            ks=self.ks,
            train_examples=self.train_examples,
            seed=config.seed,
            trunk_k=trunk_k,
        )

    @property
    def learns_answers(self) -> bool:
        return self.until is None or self.config.has_trunk

    @property
    def evaluator(self) -> Evaluator:
        config = self.config
        return Evaluator(
            config.backbone,
            config.experts,
            config.vllm,
            self.scorer,
            self.judge,
            config.seed,
            self.structured,
        )

    @property
    def seeds(self) -> list[int]:
        return self.config.seeds or [self.config.seed]

    @property
    def poolers(self) -> list[Extension]:
        return _poolers(self.config)

    @property
    def scorer(self) -> Extension | None:
        return find_scorer(self.config.scorer) if self.config.scorer else None

    def omissions(self, learns_answers: bool) -> Omissions:
        return Omissions.of(self.samples, self.config.backbone, learns_answers)

    def recorded_config(self, training: LoraTraining | None = None) -> dict[str, Any]:
        """The config for the run's record. `training` adds the values that the pipeline has chosen."""
        values = self.config.model_dump(mode="json")
        values["experts"]["representations"] = self.config.with_experts
        if training:
            values["layers"], values["partition"]["k"] = list(training.layers), list(training.ks)
            values["experts"]["learning_rate"] = training.settings.learning_rate
            if training.found_steps:
                values["experts"]["total_steps"] = training.found_steps
            elif not self.config.experts.total_steps:
                values["experts"]["steps"] = training.steps
        return values


def plan_study(
    config: StudyConfig, until: Until | None, source: Bundle | None = None, earlier: Ledger | None = None
) -> Plan:
    """Raises `InputError` for anything that would stop the study later and can be known now."""
    check_compute(config.compute)
    checks.check_keys(config)
    if deployment.id:
        checks.check_deployed_paths(config)
    plan = make_plan(config, until, source, earlier)
    if not config.compute.ray_address:  # Ray's workers have their own software
        check_quantization(plan.config.backbone, read_architecture(plan.config.backbone))
        if uses_vllm(plan.config, until):
            _check_vllm(plan)
    return plan


def _check_vllm(plan: Plan) -> None:
    """Each model that the run will launch must fit on this machine."""
    config = plan.config
    find_vllm(config.vllm)
    if plan.until is None and config.experts.engine == "vllm":
        on_enough_gpus(config.vllm, config.backbone)
    for role, endpoint in (("judge", plan.judge), ("tagger", config.tagger if plan.categories else None)):
        if endpoint and endpoint.launched:
            from router_core.endpoint.client import launch_settings  # `openai` is slow to import

            with error_context(f"The {role}"):
                launch_settings(endpoint, config.vllm)


def plan_without_clusters(
    config: StudyConfig, source: Bundle | None = None, earlier: Ledger | None = None
) -> Plan:
    """For `adopt`, `add-expert` and `train --from`, which need no clusters, tags, baselines or new trunk."""
    if isinstance(config.layers, list) and len(config.layers) > 1:
        raise InputError(f"One bundle needs one value in layers, not {config.layers}.")
    trunk, finder = (BundleTrunk.of(source), BundleFinder.of(source)) if source else (None, None)
    unused = {
        "partition": PartitionConfig(k=[1]),
        "tagger": TaggerConfig(enabled=False),
        "experts": config.experts if trunk else config.experts.without_trunk(),
        "experts.baselines": [],
        "experts.single_adapter_rates": None,
        "routing.fallback": None,
    }
    return replace(
        plan_study(config.changed(unused), None, source, earlier), given_trunk=trunk, given_finder=finder
    )


def make_plan(
    given: StudyConfig, until: Until | None, source: Bundle | None = None, earlier: Ledger | None = None
) -> Plan:
    """The plan, whether or not this machine has the software to run it.

    `source` is the bundle that the run builds on. If it is retrained, the rows of its ledger, `earlier`, keep
    their splits.
    """
    config = given.resolve()
    checks.warn_of_unprobed_rates(config)

    # The data comes first, because the model may have to be downloaded or hashed.
    samples = Samples.of(config.sources, config.seed, earlier)
    _checked_ks(config, samples, until)
    checks.check_own_code(config, _poolers(config), samples.rows)

    backbone = resolve_model(config.backbone)
    architecture = read_architecture(backbone)
    layers = config.layers_of(architecture.depth)
    checks.check_model(backbone.model, architecture, max(layers), config.experts if until is None else None)
    checks.check_attention(_poolers(config), architecture, layers)
    if config.has_trunk and not checks.can_have_trunk(given, architecture):
        config = given.changed({"experts": given.experts.without_trunk()}).resolve()
    learns_answers = until is None or config.has_trunk
    least_answer = source.manifest.prompting.max_answer_tokens if source else None
    prompter = fitted_prompter(backbone, samples.rows, learns_answers, least_answer)
    check_chats(prompter, samples, learns_answers, has_router=source is not None)
    if learns_answers:
        samples = without_long_answers(prompter, samples)
    rows, sizes = samples.rows, Counter(row.split for row in samples.rows)
    ks = _checked_ks(config, samples, until)

    logger.info("%s: %s samples", config.name, ", ".join(f"{sizes[split]} {split}" for split in SPLITS))
    if config.partition.k is None and ks[0] < DEFAULT_K:
        logger.info("K lowered to %d for %d training rows", ks[0], sizes["train"])
    examples = len(training_items(prompter.config, [row for row in rows if row.split == "train"]))
    config = config.changed(
        {
            "backbone": prompter.config,
            "backbone.max_tokens": prompter.max_tokens,
            "funnel": config.funnel.with_defaults(sizes["train"]),
            "experts.batch_size": config.experts.batch_size or default_batch_size(examples),
        }
    )
    topics = config.tagger.names()
    tagged = config.tagger.enabled and any(row.topic is None for row in rows)
    judged = until is None and config.judge.available and any(is_judged(r) for r in rows if r.split == "test")
    config = _with_other_models(config, tagged, judged)
    has_chats = any(earlier_turns(row.history, row.question, config.turns) for row in rows)
    return Plan(
        config=config,
        until=until,
        samples=samples,
        train_rows=sizes["train"],
        layers=layers,
        ks=ks,
        categories=topics if tagged else None,
        judge=config.judge if judged else None,
        validation_rows=sizes["validation"],
        train_examples=examples,
        turns=config.turns if has_chats else 1,
        structured=until is None and not judged and _has_structured_answers(config, rows),
    )


def _has_structured_answers(config: StudyConfig, rows: Sequence[StudySample]) -> bool:
    if config.scorer:
        return config.scorer == "number"
    choices = (ScorerChoice.of([row for row in rows if row.source == s.name]) for s in config.sources)
    return any(choice.structures or "number" in choice.others.values() for choice in choices)


def _checked_ks(config: StudyConfig, samples: Samples, until: Until | None) -> list[int]:
    """The numbers of clusters. Raises `InputError` if the rows are not enough for the study."""
    ks = config.partition.ks(sum(row.split == "train" for row in samples.rows), config.presets.largest_k)
    checks.check_data(config, samples.rows, max(ks), until)
    return ks


def _with_other_models(config: StudyConfig, tagged: bool, judged: bool) -> StudyConfig:
    """Pin the encoder, the tagger and the judge if the run uses them, and put every GPU to work."""
    encoded = needs_encoder(config) or (tagged and not config.tagger.available)
    encoder = resolve_model(config.encoder) if encoded else config.encoder
    workers = config.compute.workers
    if not (workers or config.compute.ray_address):  # a cluster is asked when the work starts
        gpus = (
            torch.cuda.device_count() if {config.backbone.device, encoder.device} <= {"auto", "cuda"} else 0
        )
        workers = max(1, gpus // gpus_taken(config.backbone))
    return config.changed(
        {
            "encoder": encoder,
            "tagger": pin_endpoint(config.tagger) if tagged else config.tagger,
            "judge": pin_endpoint(config.judge) if judged else config.judge,
            "compute.workers": workers,
        }
    )


def pin_endpoint(endpoint: Configured) -> Configured:
    """If we launch the endpoint's model ourselves, fill in its exact revision."""
    if not endpoint.launched:
        return endpoint
    model = resolve_model(ModelConfig(model=endpoint.model, revision=endpoint.revision))
    return endpoint.model_copy(update={"revision": model.revision})


def needs_encoder(config: StudyConfig) -> bool:
    """As a representation, or for the targets that train a pooler or choose a layer."""
    recipe, trained = (
        config.funnel.recipe,
        {pooler.name for pooler in _poolers(config) if has_weights(pooler)},
    )
    if recipe == "paper":  # this Funnel learns without targets
        trained.discard("funnel")
    needs_targets = bool(trained) or config.layers == "auto"
    return "encoder" in config.representations or (needs_targets and recipe != "encoder_free")


def uses_vllm(config: StudyConfig, until: Until | None) -> bool:
    answering = until is None and (config.experts.engine == "vllm" or config.judge.launched)
    return answering or (config.tagger.enabled and config.tagger.launched)


def _poolers(config: StudyConfig) -> list[Extension]:
    return [find_pooler(name) for name in config.representations if name != "encoder"]
