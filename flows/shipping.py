"""What `train` ships: the experts if they beat one adapter on the validation split, and else that adapter."""

import logging

from flows.config import StudyConfig
from flows.planning.plan import Plan
from flows.planning.steps import Steps
from flows.runtime.run import Run
from router_core.bundle.manifest import BASE, Trunk
from router_core.evaluation.selection import SINGLE_ADAPTER
from router_core.partition.config import PartitionConfig
from router_core.pooling.poolers import find_pooler
from storage.artifacts import Artifact
from storage.ledgers import trained_with
from tasks.engine.step import Columns, Step
from tasks.stages.bundle import BundleRouter, TrainedExperts
from tasks.stages.evaluation.confidence import Confidence
from tasks.stages.evaluation.single_adapter import ShipChoice, choose_to_ship
from tasks.stages.experts.budget import Placement
from tasks.stages.partition.choices import Decide
from tasks.stages.partition.clusters import Reduced, cluster
from tasks.stages.partition.head import FitHeadToClusters, fit_heads
from tasks.stages.pooling.finder import train_finders
from tasks.stages.pooling.states import States
from tasks.stages.pooling.vectors import PooledVectors
from tasks.stages.trunk import TRUNK

logger = logging.getLogger(__name__)


def ships_experts(decide: Decide, plan: Plan, steps: Steps) -> bool:
    if choice := _ship_choice(plan, steps):
        return decide(choice) != SINGLE_ADAPTER
    if plan.config.experts.ship == "best":
        logger.info("single_adapter is not among the baselines, so the experts are shipped without a check.")
    return True


def shipping_steps(plan: Plan, steps: Steps) -> list[Step]:
    """All that shipping may have to build."""
    choice = _ship_choice(plan, steps)
    return [
        confidence_of(plan, steps, True),
        *([choice, confidence_of(plan, steps, False)] if choice else []),
    ]


def confidence_of(plan: Plan, steps: Steps, of_experts: bool) -> Confidence:
    system = steps.routed if of_experts else steps.single_adapter
    assert system
    head = _routed_head(steps) if of_experts else _one_cluster_head(plan, steps)
    ((validation, _),) = plan.evaluator([system.on_validation])
    return Confidence(validation, steps.scores_of(system.columns["system"]), head, tuple(system.experts))


def _routed_head(steps: Steps) -> FitHeadToClusters:
    wanted = steps.routed.columns["partition_id"]
    return next(head for head in steps.heads if head.partition.columns["partition_id"] == wanted)


def _ship_choice(plan: Plan, steps: Steps) -> ShipChoice | None:
    if plan.config.experts.ship == "experts" or steps.single_adapter is None:
        return None
    return choose_to_ship(steps.routed, steps.single_adapter, plan.evaluator)


def _one_adapter(steps: Steps) -> Step:
    adapter = steps.single_adapter and steps.single_adapter.experts[SINGLE_ADAPTER].adapter
    assert adapter
    return adapter


def _one_cluster_head(plan: Plan, steps: Steps) -> FitHeadToClusters:
    """A router with one cluster still flags a prompt that is far from the training data."""
    config, layer = plan.config, steps.training.layers[0]
    # The adapter is so close to its trunk that the trunk's finder serves it too.
    finder = train_finders(plan.samples, config.backbone, steps.trunk, [layer])[layer]
    states = States(
        plan.samples, config.backbone, layer, _one_adapter(steps), finder=finder, turns=plan.turns
    )
    vectors = PooledVectors(states, find_pooler("average"))
    unreduced = PartitionConfig(reducer=["none"])
    partitions = cluster([Reduced(vectors, unreduced.reductions()[0], config.seed)], [1], unreduced)
    return fit_heads(partitions, config.routing, plan.train_rows, config.has_trunk)[0]


def the_experts(run: Run, plan: Plan, steps: Steps) -> TrainedExperts:
    workspace, columns, head = run.workspace, steps.routed.columns, _routed_head(steps)
    return TrainedExperts(
        router=router_of(plan.config, head.artifact(workspace), columns),
        samples=plan.samples.artifact(workspace),
        partition=head.partition.artifact(workspace),
        adapters={about["expert"]: step.artifact(workspace) for step, about in steps.routed.adapters()},
        tags=[step.artifact(workspace) for step in steps.tags],
        scores=steps.scores_of("routed").artifact(workspace),
        one_adapter_scores=steps.scores_of(SINGLE_ADAPTER).artifact(workspace)
        if steps.single_adapter
        else None,
        trained_with=trained_with(plan.recorded_config(steps.training)),
    )


def the_one_adapter(run: Run, plan: Plan, steps: Steps) -> TrainedExperts:
    """The adapter is the bundle's only expert, and its trunk. So `add-expert` can branch from it later."""
    config, workspace = plan.config, run.workspace
    adapter, layer, head = _one_adapter(steps), steps.training.layers[0], _one_cluster_head(plan, steps)
    run.record_plan([head])
    run.build([head])

    router = BundleRouter(
        backbone=config.backbone,
        encoder=config.encoder,
        head=head.artifact(workspace),
        representation="average",
        layer=layer,
        clusters=[SINGLE_ADAPTER],
        fallback=SINGLE_ADAPTER,
        trunk=Trunk(expert=SINGLE_ADAPTER, first_branch_block=layer + 1),
        turns=config.turns,
    )
    return TrainedExperts(
        router=router,
        samples=plan.samples.artifact(workspace),
        partition=head.partition.artifact(workspace),
        adapters={SINGLE_ADAPTER: adapter.artifact(workspace)},
        tags=[step.artifact(workspace) for step in steps.tags],
        scores=steps.scores_of(SINGLE_ADAPTER).artifact(workspace),
        one_adapter_scores=None,
        trained_with=trained_with(plan.recorded_config(steps.training)),
    )


def router_of(config: StudyConfig, head: Artifact, columns: Columns) -> BundleRouter:
    """For the set of experts that has these columns in SQL."""
    first_block = Placement(columns["regime"], columns["layer"]).first_block
    return BundleRouter(
        backbone=config.backbone,
        encoder=config.encoder,
        head=head,
        representation=columns["representation"],
        # The encoder's plugin experts are above a layer too, but its router reads none.
        layer=None if columns["representation"] == "encoder" else columns["layer"],
        clusters=[f"c{number}" for number in range(columns["k"])],
        fallback=config.routing.fallback or BASE,
        trunk=Trunk(expert=TRUNK, first_branch_block=first_block) if config.has_trunk else None,
        turns=config.turns,
    )
