"""What is checked before a run starts. Each check raises `InputError` with the cause and the remedy."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from flows.config import StudyConfig, Until
from router_core.backbone.architecture import Architecture
from router_core.bundle.publishing import check_destination
from router_core.data.locations import on_hub
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.evaluation.judge import JUDGE
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.scoring import check_formats, score_answer
from router_core.experts.config import ExpertsConfig
from router_core.extensions import Extension
from router_core.partition.clusterers import find_clusterer
from router_core.partition.reduce import MIN_TRAIN_ROWS
from router_core.partition.selection import MIN_VALIDATION_ROWS
from router_core.pooling.config import BUILT_IN_REPRESENTATIONS
from router_core.pooling.pooler import reads_attention
from router_core.pooling.poolers import has_weights
from router_core.retraining.config import RetrainConfig
from tasks.stages.evaluation.scores import OVERALL

logger = logging.getLogger(__name__)

_NO_WEIGHTS = ("linear_attention", "conv", "mamba")


def check_data(config: StudyConfig, rows: Sequence[StudySample], k: int, until: Until | None) -> None:
    if any(source.name == OVERALL for source in config.sources):
        raise InputError(f"sources: {OVERALL!r} names the scores over all sources. Choose another `name`.")
    train = [row for row in rows if row.split == "train"]
    distinct = len({row.user_turn for row in train})
    if isinstance(config.partition.k, list) and k > distinct:
        raise InputError(
            f"partition.k is {k}, but the training split has only {distinct} different questions "
            f"(of {len(rows)} rows). Lower K or add data."
        )
    if distinct < MIN_TRAIN_ROWS:
        raise InputError(
            f"The training split has {distinct} different questions (of {len(rows)} rows); "
            f"clustering needs at least {MIN_TRAIN_ROWS}."
        )
    held_out = sum(row.split == "validation" for row in rows)
    if "auto" in (config.layers, config.partition.k) and held_out < MIN_VALIDATION_ROWS:
        raise InputError(
            f"`auto` chooses on the validation split, which has {held_out} rows and needs "
            f"{MIN_VALIDATION_ROWS}. Add data, or give layers and partition.k as numbers."
        )
    if until is not None:
        return
    if not any(row.split == "test" for row in rows):
        raise InputError(
            f"None of the {len(rows)} rows, in {len({row.unit for row in rows})} units, is in the test "
            "split, so nothing could be scored. Rows of one group or conversation form one unit. "
            "Add data, mark test rows in a `split` column, "
            "or pass --until partition."
        )
    untrained = {row.source for row in rows} - {row.source for row in train}
    if untrained and "by_source" in config.experts.baselines:
        raise InputError(
            f"The source {min(untrained)!r} has no training rows, so it cannot have its own adapter. "
            "Take by_source out of experts.baselines."
        )


def check_keys(config: StudyConfig) -> None:
    """A key goes only to the host that it is for."""
    judge, tagger = config.judge, config.tagger
    hosts = {urlsplit(url).hostname for url in (judge.url, tagger.url) if url}
    if len(hosts) > 1 and judge.key_variable == tagger.key_variable and os.environ.get(judge.key_variable):
        raise InputError(
            f"The judge and the tagger are on different hosts, and both would get the key in "
            f"{judge.key_variable}. Give one of them another `key_variable`."
        )


def check_deployed_paths(config: StudyConfig) -> None:
    """Nobody watches a deployment's run, so a missing folder must not become a stranger's download."""
    model = Path(config.backbone.model)
    if len(model.parts) == 2 and model.parent.is_dir() and not model.exists():
        raise InputError(
            f"There is no model at {model}. As {model.parent} is a folder here, it is no Hub id."
        )
    for source in config.sources:
        if source.path and "://" not in source.path and on_hub(source.path):
            raise InputError(
                f"There is no data at {source.path}. In a deployment, name a data set on the Hub as "
                f"hf://datasets/{source.path}."
            )


def check_own_code(config: StudyConfig, poolers: Sequence[Extension], rows: Sequence[StudySample]) -> None:
    """Load the poolers, the clustering method and the scorer, any of which may be the user's."""
    for pooler in poolers:
        if has_weights(pooler) and pooler.name != "funnel" and not hasattr(pooler.load(), "fit"):
            raise InputError(
                f"The pooler {pooler.name} is a class, so it needs a static method fit(examples, seed). "
                "A pooler without weights is a plain function."
            )
    find_clusterer(config.partition.method)
    if config.scorer:
        _check_scorer(find_scorer(config.scorer), rows)


def _check_scorer(scorer: Extension, rows: Sequence[StudySample]) -> None:
    """Scoring comes after training, so try the scorer now, on one gold answer."""
    if scorer.name == JUDGE:
        raise InputError(f"The name {JUDGE!r} is reserved for the judge's scores. Rename your scorer.")
    check_formats(scorer, rows)
    score_answer(rows[0], rows[0].reply, scorer)


def check_model(model: str, architecture: Architecture, layer: int, experts: ExpertsConfig | None) -> None:
    """`experts` is None if the run trains none."""
    if layer >= architecture.depth:
        raise InputError(
            f"layers has {layer}, but {model} has {architecture.depth} blocks, "
            f"numbered 0 to {architecture.depth - 1}."
        )
    if experts:
        regimes = {*experts.regimes, *(experts.baseline_regimes or ())}
        check_adaptable(model, architecture, layer if "plugin" in regimes else None)


def check_attention(poolers: Sequence[Extension], architecture: Architecture, layers: Sequence[int]) -> None:
    without = [layer for layer in layers if architecture.layer_types[layer] in _NO_WEIGHTS]
    if without and (pooler := next(filter(reads_attention, poolers), None)):
        raise InputError(
            f"The pooler {pooler.name} reads attention weights, and block {without[0]} has none. "
            "Choose other layers, or take it out of representations."
        )


def check_adaptable(model: str, architecture: Architecture, plugin_layer: int | None) -> None:
    if not architecture.causal:
        raise InputError(f"{model} is an encoder and cannot generate answers. Pass --until partition.")
    if not architecture.targets[-1]:
        raise InputError(f"The blocks of {model} have no linear layer for LoRA. Pass --until partition.")
    if plugin_layer == architecture.depth - 1:
        raise InputError(
            f"layers has {plugin_layer}, the last block of {model}, which leaves no block for a plugin "
            "adapter. Choose a lower layer, or experts.regimes: [all_layers]."
        )


def can_have_trunk(config: StudyConfig, architecture: Architecture) -> bool:
    """A study with `--until partition` may use a model that LoRA cannot adapt, such as an encoder."""
    if architecture.causal and any(architecture.targets):
        return True
    logger.log(
        logging.WARNING if "recipe" in config.experts.model_fields_set else logging.INFO,
        "%s cannot have a trunk, so its own hidden states are clustered.",
        config.backbone.model,
    )
    return False


def check_one_bundle(config: StudyConfig) -> None:
    """The config must give exactly one set of experts."""
    settings: dict[str, Sequence[object]] = {
        "experts.representations": config.routed,
        "layers": config.layers if isinstance(config.layers, list) else [None],
        "partition.k": config.partition.k if isinstance(config.partition.k, list) else [None],
        "experts.regimes": config.experts.regimes,
    }
    for key, values in settings.items():
        if len(values) != 1:
            raise InputError(
                f"One bundle needs one value in {key}, not {values}. Compare several with `study`."
            )
    check_servable(config.routed)


def check_servable(representations: Sequence[str]) -> None:
    """A bundle may come from anyone, so it never names code to import."""
    for name in representations:
        if name not in BUILT_IN_REPRESENTATIONS:
            raise InputError(
                f"Only a built-in pooler can go into a bundle or be timed, and {name} is your own. "
                "Compare it with `study`. To serve it, add it to the table in router_core/pooling/poolers."
            )


def warn_of_cluster_settings(config: StudyConfig, command: str) -> None:
    """Only a warning, so that a study's config can be reused."""
    unused = [
        f"{name}.{key}"
        for name in ("partition", "tagger")
        for key in sorted(getattr(config, name).model_fields_set)
    ]
    given = config.experts.model_fields_set
    own = ("baselines", "single_adapter_rates", "ship", "trunk_share")
    unused += [f"experts.{key}" for key in own if key in given]
    unused += ["routing.fallback"] if config.routing.fallback else []
    unused += ["experts.recipe"] if command == "adopt" and "recipe" in given else []
    if unused:
        logger.warning(
            "`%s` makes no clusters, tags or baselines, so it ignores %s.", command, ", ".join(unused)
        )


def warn_of_unprobed_rates(config: StudyConfig) -> None:
    if config.has_trunk and config.experts.learning_rate and config.experts.single_adapter_rates:
        logger.warning("experts.learning_rate is set, so experts.single_adapter_rates are not probed.")


def check_out(out: str, workspace: str) -> None:
    check_destination(Path(out))
    if "://" not in workspace and Path(workspace).resolve().is_relative_to(Path(out).resolve()):
        raise InputError(f"--out {out} would hold the workspace {workspace}. Keep the two apart.")


def warn_of_retrain_settings(config: StudyConfig) -> None:
    if config.retrain != RetrainConfig():
        logger.warning("Only `train --from` uses the `retrain` settings, so this run ignores them.")
