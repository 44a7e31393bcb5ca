"""The cells of a study's grid: a representation at a layer, in K clusters."""

from collections.abc import Iterator, Sequence
from itertools import product

from flows.planning.plan import Plan
from flows.runtime.run import Execution
from router_core.data.omissions import announce
from router_core.pooling.config import Representation
from tasks.stages.partition.clusters import Partition, Reduced
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import BackboneTargets, EncoderTargets, Targets
from tasks.stages.pooling.training import TrainedFunnel
from tasks.stages.pooling.vectors import PooledVectors, Vectors


def plan_cells(plan: Plan) -> list[FitHeadToClusters]:
    """Each cell as its last step: vectors, then L2 and UMAP, K-means, and the head compiled from that."""
    false_alarms = plan.config.routing.false_alarms
    return [FitHeadToClusters.of(p, false_alarms) for p in plan_partitions(plan) if not p.reduced.sweep]


def plan_partitions(plan: Plan) -> Iterator[Partition]:
    """The cells' partitions, then those of every other seed and reducer."""
    config = plan.config
    for number, (seed, reduction) in enumerate(product(plan.seeds, config.partition.reductions())):
        for representation in config.representations:
            for layer in plan.layers[:1] if representation == "encoder" else plan.layers:
                reduced = Reduced(
                    plan_vectors(plan, representation, layer, seed), reduction, seed, number > 0
                )
                yield from (Partition(reduced, k) for k in plan.ks)


def plan_vectors(plan: Plan, representation: Representation, layer: int, seed: int) -> Vectors:
    config = plan.config
    if representation == "encoder":
        return EncodedVectors(plan.samples, config.encoder)
    states = States(plan.samples, config.backbone, layer)
    if representation != "funnel":
        return PooledVectors(states, representation)
    targets = None if config.funnel.recipe == "paper" else plan_targets(plan, layer)
    seed = seed if config.funnel.seed is None else config.funnel.seed
    return PooledVectors(states, representation, TrainedFunnel(states, config.funnel, seed, targets))


def plan_targets(plan: Plan, layer: int) -> Targets:
    config = plan.config
    if config.funnel.recipe == "encoder_free":
        return BackboneTargets(States(plan.samples, config.backbone, layer))
    return EncoderTargets(EncodedVectors(plan.samples, config.encoder))


def build_samples(run: Execution, plan: Plan, replies: bool) -> None:
    """Warns of the rows that are skipped or cut. `replies` says whether experts learn the answers."""
    omissions = plan.omissions(replies)
    run.stage([(plan.samples, {}), (omissions, {})])
    announce(omissions.load(run.workspace))


def build_vectors(run: Execution, vectors: Sequence[Vectors]) -> None:
    run.stage((v, {}) for v in vectors if isinstance(v, EncodedVectors))  # a bad encoder fails early
    funnels = {v.funnel.key: v.funnel for v in vectors if v.funnel}
    run.stage((f, {"layer": f.states.layer, "seed": f.seed}) for f in funnels.values())


def build_cells(run: Execution, cells: Sequence[FitHeadToClusters], sweep: Sequence[Partition] = ()) -> None:
    partitions = [*(cell.partition for cell in cells), *sweep]
    build_vectors(run, [partition.vectors for partition in partitions])
    run.stage([*((p, p.columns) for p in partitions), *((cell, cell.partition.columns) for cell in cells)])
