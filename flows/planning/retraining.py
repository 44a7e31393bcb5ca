"""Plan a `train --from`: the bundle's settings, the rows' old splits, and the checks."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefect.runtime import deployment

from flows.config import TrainConfig
from flows.planning.from_bundle import with_bundle_settings
from flows.planning.plan import Plan, plan_without_clusters
from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger, TrainedWith
from router_core.bundle.manifest import BASE
from router_core.data.known_rows import has_answer, prompt_part, prompts_of, row_hash
from router_core.errors import InputError
from router_core.evaluation.scorers import SCORERS
from router_core.partition.config import RoutingConfig
from storage.ledgers import find_ledger, with_stored_answers
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

# What a retraining uses of the sections that otherwise shape the router, the trunk or the baselines.
_USED = {
    "funnel": set[str](),
    "encoder": {"device", "dtype"},
    "partition": set[str](),
    "tagger": set[str](),
    "routing": set[str](),
    "experts": {
        *("batch_size", "learning_rate", "branch_rate", "engine", "generation_batch_size"),
        *("gradient_checkpointing", "checkpoint_seconds"),
    },
}


@dataclass(frozen=True)
class Retraining:
    plan: Plan
    bundle: Bundle
    ledger: Ledger

    @property
    def routed_experts(self) -> list[str]:
        """The ids of the experts that have rows of their own. A mere fallback has none."""
        routing, known = self.bundle.manifest.routing, self.bundle.adapter_folders()
        return [name for name in dict.fromkeys([*routing.clusters, *routing.added]) if name in known]

    @property
    def learners(self) -> list[str]:
        """With the fallback, which learns the rows that fit no expert, unless it is the base model."""
        fallback = self.bundle.manifest.routing.fallback
        return [*dict.fromkeys([*self.routed_experts, *([] if fallback == BASE else [fallback])])]

    @property
    def owners(self) -> dict[str, str]:
        """For each expert in the ledger that `edit` has not dropped: the one that has its rows now."""
        manifest = self.bundle.manifest
        found = {i: manifest.resolve(i) for i in self.ledger.learned if i not in manifest.routing.dropped}
        return {earlier: now for earlier, now in found.items() if now and now in self.learners}

    @cached_property
    def corrections(self) -> set[str]:
        """The hashes of the training rows that replace a wrong answer, in the files or in the bundle."""
        learned = {row for own in self.ledger.learned.values() for row in own if has_answer(row)}
        train = {row.sample_id: row_hash(row) for row in self.plan.samples.rows if row.split == "train"}
        edited, written = prompts_of(learned - {*train.values()}), self.plan.samples.revision.corrections
        return {name for i, name in train.items() if i in written or prompt_part(name) in edited} - learned

    @property
    def settled(self) -> dict[str, str]:
        """The expert that keeps a training row, by the row's hash or by that of its prompt.

        The others are routed, so that the expert that will get their prompts is the one that learns them.
        """
        present, corrected = {*map(row_hash, self.plan.samples.rows)}, prompts_of(self.corrections)
        found: dict[str, str] = {}
        for earlier, now in self.owners.items():
            for row in self.ledger.learned[earlier] if now in self.routed_experts else ():
                if (row in present or not has_answer(row)) and prompt_part(row) not in corrected:
                    found |= {row: now, prompt_part(row): now}
        return found


def plan_retraining(config: TrainConfig, bundle: Bundle, workspace: str) -> Retraining:
    ledger = find_ledger(bundle, Workspace.at(workspace)) or _guessed_ledger(bundle)
    if unused := _unused_settings(config):
        logger.warning("--from keeps the bundle's router and trunk, so it ignores %s.", ", ".join(unused))
    if ledger.recipe.own_scoring and not (config.scorer or config.judge.available):
        logger.warning("The bundle was scored by a judge or your own scorer. To use that, give it again.")
    config = _with_recipe(config.changed({"routing": RoutingConfig()}), ledger.recipe)
    plan = plan_without_clusters(with_bundle_settings(config, bundle), bundle, ledger)

    ledger = with_stored_answers(ledger.with_answers(plan.samples.rows), Workspace.at(workspace))
    job = Retraining(plan, bundle, ledger)
    missing, learned = ledger.count_missing(plan.samples.rows, job.owners)
    if missing > config.retrain.max_missing * learned:
        raise InputError(
            f"The files lack {missing} of the {learned} questions that the bundle was trained on. "
            "--from takes all the data, so give the old files too. If those rows are meant to go, add "
            "--set retrain.max_missing=1."
        )
    return job


def _guessed_ledger(bundle: Bundle) -> Ledger:
    logger.warning(
        "Neither the bundle nor the workspace says which rows it was trained on, so all its experts are "
        "retrained this once. If it was trained with another `seed` than 0, give that one, or its test rows "
        "will change."
    )
    first_release = bundle.manifest.prompting.chat_format == "plain"
    return Ledger(
        recipe=TrainedWith(split_rule="questions", max_cut_rows=1) if first_release else TrainedWith()
    )


def _with_recipe(config: TrainConfig, recipe: TrainedWith) -> TrainConfig:
    taken_over: dict[str, Any] = {
        "seed": recipe.seed,
        "backbone.max_cut_rows": recipe.max_cut_rows,
        "experts.batch_size": recipe.batch_size,
        "experts.learning_rate": recipe.learning_rate,
    }
    if recipe.scorer in SCORERS and not config.judge.available:
        taken_over["scorer"] = recipe.scorer
    return config.changed({key: value for key, value in taken_over.items() if not _is_chosen(config, key)})


def _unused_settings(config: TrainConfig) -> list[str]:
    keys = ["seeds", "representations", "layers"]
    for section, used in _USED.items():
        keys += [f"{section}.{name}" for name in sorted(getattr(config, section).model_fields_set - used)]
    return [key for key in keys if _is_chosen(config, key)]


def _is_chosen(config: TrainConfig, key: str) -> bool:
    """A form in the Prefect UI sends the defaults too, so in a deployment only another value counts."""
    if not deployment.id:
        return config.given(key)
    *section, name = key.split(".")
    owner = getattr(config, section[0]) if section else config
    default = config.preset.settings.get(
        key, type(owner).model_fields[name].get_default(call_default_factory=True)
    )
    return config.given(key) and getattr(owner, name) != default
