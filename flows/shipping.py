"""Never ship worse: if the experts do not beat one adapter on the validation split, ship that adapter."""

import logging
from pathlib import Path

from flows.planning.plan import Plan
from flows.planning.steps import Steps
from flows.runtime.run import Run
from router_core.bundle.manifest import Trunk
from router_core.evaluation.profiles import profile_experts, score_experts
from router_core.evaluation.selection import SINGLE_ADAPTER
from router_core.partition.config import PartitionConfig
from router_core.pooling.poolers import find_pooler
from router_core.pooling.restyling import RESTYLED_SHARE
from storage.ledgers import first_ledger
from storage.tables import read_table
from tasks.stages.bundle import BundleExpert, BundleRouter, assemble_bundle, with_typical_first
from tasks.stages.evaluation.single_adapter import choose_to_ship
from tasks.stages.partition.choices import Decide
from tasks.stages.partition.clusters import Reduced, cluster
from tasks.stages.partition.head import fit_heads
from tasks.stages.pooling.states import States
from tasks.stages.pooling.vectors import PooledVectors

logger = logging.getLogger(__name__)


def ships_experts(decide: Decide, plan: Plan, steps: Steps) -> bool:
    if plan.config.experts.ship == "experts":
        return True
    if not steps.single_adapters:
        logger.info("single_adapter is not among the baselines, so the experts are shipped without a check.")
        return True
    routed = next(system for system in steps.systems if system.columns["system"] == "routed")
    return decide(choose_to_ship(routed, steps.single_adapters[0], plan.evaluator)) != SINGLE_ADAPTER


def ship_single_adapter(run: Run, plan: Plan, steps: Steps, out: str, examples: int) -> None:
    """The adapter is the bundle's only expert, and its trunk. So `add-expert` can branch from it later.

    The router has one cluster. It still flags a prompt that is far from the training data.
    """
    config, adapter, layer = plan.config, steps.single_adapters[0], steps.training.layers[0]
    restyle = RESTYLED_SHARE if config.has_trunk else 0.0
    states = States(plan.samples, config.backbone, layer, adapter, restyle=restyle, turns=plan.turns)
    vectors = PooledVectors(states, find_pooler("average"))
    unreduced = PartitionConfig(reducer=["none"])
    partitions = cluster([Reduced(vectors, unreduced.reductions()[0], config.seed)], [1], unreduced)
    (head,) = fit_heads(partitions, config.routing, plan.train_rows, config.has_trunk)
    run.record_plan([head])
    run.build([head])

    trunk = Trunk(expert=SINGLE_ADAPTER, first_branch_block=layer + 1)
    routing = "average", layer, [SINGLE_ADAPTER], SINGLE_ADAPTER, trunk, config.turns
    router = BundleRouter(config.backbone, config.encoder, head.artifact(run.workspace), *routing)
    train, test = plan.samples.of_split(run.workspace, "train"), plan.samples.of_split(run.workspace, "test")
    members = with_typical_first({SINGLE_ADAPTER: train}, router.head, examples)
    answers = next(step for step, columns in steps.scores if columns["system"] == SINGLE_ADAPTER)
    tagged = (row for step in steps.tags for row in read_table(step.artifact(run.workspace), "tags"))
    tags = {row["sample_id"]: row["topic"] for row in tagged}
    profiles = profile_experts(members, score_experts(test, answers.load(run.workspace)), tags)
    questions = [row.question for row in members[SINGLE_ADAPTER][:examples]]
    expert = BundleExpert(SINGLE_ADAPTER, "general", adapter.artifact(run.workspace), questions)
    samples = plan.samples.load(run.workspace)
    expert_of = {sample.sample_id: SINGLE_ADAPTER for sample in samples}
    ledger = first_ledger(plan.recorded_config(steps.training), samples, expert_of)
    assemble_bundle(Path(out), router, [expert], ledger.to_file(), profiles)
    logger.info("Wrote the bundle %s with one adapter.", out)
