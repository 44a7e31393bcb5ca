"""Add an expert to a bundle, from new data. The other experts and the router stay as they are."""

import logging
from dataclasses import dataclass
from pathlib import Path

from flows.config import StudyConfig
from flows.pipeline import pipeline
from flows.planning.checks import check_out, warn_of_cluster_settings
from flows.planning.from_bundle import open_source, with_bundle_settings
from flows.planning.plan import Plan, plan_without_clusters
from flows.planning.steps import Steps
from flows.quality_check import bundle_scores, compare_scores
from flows.runtime.building import build_samples
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run
from flows.runtime.timing import announce_time
from router_core.bundle.adding import Addition, extended_draft, free_id, read_reference
from router_core.bundle.folder import Bundle
from router_core.bundle.naming import cluster_titles
from router_core.bundle.publishing import check_replaceable, publish
from router_core.evaluation.endings import check_replies_end
from router_core.evaluation.profiles import profile_experts, score_experts, typical_first
from storage.ledgers import find_ledger
from tasks.stages.bundle import stored_expert
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.adapters import ImportedAdapter
from tasks.stages.experts.subsets import Subset
from tasks.stages.experts.systems import Answerer, System, TrainedAdapter
from tasks.stages.pooling.vectors import read_novelty

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AddedExpert(Addition):
    expert: str
    """Its name."""
    run_id: str
    comparison: str
    """In words: how it scores against the bundle that it extends."""


@managed_flow("add-expert", run_name="{config.name}")
def add_expert(
    config: StudyConfig,
    bundle: str,
    out: str,
    workspace: str = "workspace",
    name: str | None = None,
    adapter: str | None = None,
    force: bool = False,
) -> AddedExpert:
    """Train the expert on the config's sources, unless `adapter` names a finished one.

    Args:
        config: The base model, and the new expert's data.
        bundle: The folder of the bundle to extend.
        out: The folder to write the extended bundle to.
        workspace: The folder or s3:// URL for results and cached work.
        name: The new expert's name. Default: one that describes its data.
        adapter: A PEFT folder or a Hub id, to use in place of training.
        force: Replace a bundle at `out` even if it is not the one that is extended.
    """
    opened = open_source(bundle, out)
    plan, imported = plan_addition(config, opened, out, workspace, adapter, force)
    warn_of_cluster_settings(config, "add-expert")
    config, samples, expert_id = plan.config, plan.samples, free_id(opened)

    with start_run("study", config.name, plan.recorded_config(), workspace, config.compute, out) as run:
        steps = pipeline(plan, run.decide)
        novelty, layer = steps.heads[0].novelty, opened.manifest.routing.layer
        lora = imported or _new_expert(config, opened, steps)
        regime = "plugin" if layer is not None and lora.first_block > layer else "all_layers"
        system = System(
            "added",
            {"system": "added", "regime": regime},
            samples,
            {expert_id: Answerer(Subset(samples), lora)},
        )
        ((scores, columns),) = plan.evaluator([system])
        previous, _ = bundle_scores(plan, opened, config.backbone)

        run.record_plan([novelty, scores, previous], plan.recorded_config(steps.training))
        check_judge([scores.verdicts], run.workspace)
        build_samples(run, plan, learns_answers=imported is None)
        announce_time(run, plan, [novelty, scores, previous])
        run.build([novelty])
        run.build(system.adapters())
        run.build([(scores, columns)])
        run.build_aside([previous])

        rows, answers = samples.load(run.workspace), scores.load(run.workspace)
        check_replies_end(config.backbone, rows, answers, [expert_id])
        vectors = read_novelty(novelty, run.workspace, [row.sample_id for row in rows])
        splits, train = [row.split for row in rows], [row for row in rows if row.split == "train"]
        typical = typical_first(train, vectors[[split == "train" for split in splits]].vectors.numpy())
        profiles = profile_experts({expert_id: typical}, score_experts(rows, answers))
        title = name or cluster_titles({expert_id: rows})[expert_id]
        earlier = find_ledger(opened, run.workspace)
        ledger = earlier.with_expert(expert_id, rows) if earlier else None
        expert = stored_expert(expert_id, title, lora.artifact(run.workspace))
        draft, added = extended_draft(opened, expert, vectors, splits, config.routing, profiles, ledger)
        written = publish(draft.with_answer_limit(config.backbone.answer_limit), Path(out), force=force)
        gain = compare_scores(run, earlier, previous, scores)
        finding = "The bundle was trained on all the new test questions, so no comparison would be fair."
        if gain:
            finding = gain.sentence("The new expert", "the adapters that answered its rows before")
        run.note("compared", finding)
    return AddedExpert(**vars(added), expert=written.names[expert_id], run_id=run.id, comparison=finding)


def _new_expert(config: StudyConfig, bundle: Bundle, steps: Steps) -> TrainedAdapter:
    """A branch of the bundle's trunk, or else an adapter on the same blocks as the other experts."""
    rows, trunk = Subset(steps.training.samples), bundle.manifest.trunk
    if trunk and steps.trunk and config.experts.recipe == "shared":
        if fixed := [key for key in ("rank", "alpha", "dropout") if key in config.experts.model_fields_set]:
            logger.warning("A branch has its trunk's %s, so your value is ignored.", " and ".join(fixed))
        return steps.training.branch(steps.trunk, rows, trunk.first_branch_block, "added")
    first_block = min(min(expert.layers) for expert in bundle.manifest.experts)
    return steps.training.adapter(rows, first_block, "added")


def plan_addition(
    config: StudyConfig, bundle: Bundle, out: str, workspace: str, adapter: str | None, force: bool
) -> tuple[Plan, ImportedAdapter | None]:
    check_out(out, workspace)
    if not force:
        check_replaceable(Path(out), bundle)
    read_reference(bundle)
    bundle = bundle.with_turns(config.routing.turns)
    plan = plan_without_clusters(with_bundle_settings(config, bundle), bundle)
    return plan, ImportedAdapter.of(adapter, "added", plan.config.backbone) if adapter else None
