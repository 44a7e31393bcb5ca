"""Build the pipeline's steps, one stage after another. Each step's inputs are built on demand."""

from collections.abc import Sequence

from flows.pipeline import pipeline
from flows.planning.plan import Plan
from flows.planning.steps import Steps
from flows.runtime.run import Run
from router_core.data.omissions import announce
from tasks.engine.step import Columns, with_inputs
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.estimate import announce_training
from tasks.stages.experts.systems import TrainedAdapter
from tasks.stages.partition.clusters import Partition, warn_of_catch_all
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.vectors import Vectors
from tasks.stages.trunk import FullAdapter


def build_study(run: Run, plan: Plan) -> Steps:
    build_samples(run, plan, plan.learns_answers)
    steps = pipeline(plan, run.decide)
    run.record_plan(steps.goals, plan.recorded_config(steps.training))
    check_judge((scores.verdicts for scores, _ in steps.scores), run.workspace)

    run.build(steps.tags)
    build_trunk(run, steps)
    build_routers(run, steps.partitions, steps.heads)
    for head in steps.heads:
        if head.vectors.representation in plan.config.routed:
            warn_of_catch_all(head.partition, run.workspace)
    run.build(steps.maps)
    build_adapters(run, steps.adapters)
    choices = [adapter.choice for adapter in steps.single_adapters if adapter.choice]
    run.build([*choices, *steps.scores])
    run.build(steps.compute)
    return steps


def build_trunk(run: Run, steps: Steps) -> None:
    if isinstance(steps.trunk, FullAdapter):
        needed = with_inputs(steps.heads).values()
        run.build(step for step in needed if isinstance(step, EncodedVectors))  # so a bad encoder fails early
        announce_training(run.builder.outdated([steps.trunk]), run.workspace, run.builder.workers)
        run.builder.build([steps.trunk])  # SQL shows it later, as part of each system that has it
        run.builder.raise_failures()


def build_samples(run: Run, plan: Plan, learns_answers: bool) -> None:
    """Also warns about the rows that are skipped or truncated."""
    omissions = plan.omissions(learns_answers)
    run.build([plan.samples, omissions])
    announce(omissions.load(run.workspace))


def build_poolers(run: Run, vectors: Sequence[Vectors]) -> None:
    run.build(step for step in vectors if isinstance(step, EncodedVectors))  # so a bad encoder fails early
    trained = {step.trained.key: step.trained for step in vectors if step.trained}
    run.build((step, {"layer": step.states.layer, "seed": step.seed}) for step in trained.values())


def build_routers(run: Run, partitions: Sequence[Partition], heads: Sequence[FitHeadToClusters]) -> None:
    build_poolers(run, [partition.vectors for partition in partitions])
    run.build([*((p, p.columns) for p in partitions), *((head, head.partition.columns) for head in heads)])


def build_adapters(
    run: Run, adapters: Sequence[tuple[TrainedAdapter, Columns]], has_router: bool = False
) -> None:
    """After a failed adapter the run goes on, so that the systems without it are still scored."""
    announce_training(
        run.builder.outdated(step for step, _ in adapters), run.workspace, run.builder.workers, has_router
    )
    run.build(adapters, keep_going=True)
