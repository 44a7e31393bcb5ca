"""Build the pipeline's steps, one stage after another. Each step's inputs are built on demand."""

from collections.abc import Sequence

from flows.pipeline import pipeline
from flows.planning.plan import Plan
from flows.runtime.run import Run
from router_core.data.omissions import announce
from tasks.engine.step import Columns
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.experts.adapters import Adapter
from tasks.stages.experts.estimate import announce_training
from tasks.stages.partition.clusters import Partition
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.vectors import Vectors


def build_study(run: Run, plan: Plan) -> None:
    build_samples(run, plan, learns_answers=plan.until is None)
    steps = pipeline(plan, run.decide)
    run.record_plan(steps.goals, plan.recorded_config(steps.training))
    check_judge((scores.verdicts for scores, _ in steps.scores), run.workspace)

    run.build(steps.tags)
    build_routers(run, steps.partitions, steps.heads)
    run.build(steps.maps)
    build_adapters(run, steps.adapters)
    run.build(steps.scores)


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


def build_adapters(run: Run, adapters: Sequence[tuple[Adapter, Columns]]) -> None:
    """After a failed adapter the run goes on, so that the systems without it are still scored."""
    announce_training(run.builder.outdated(step for step, _ in adapters), run.workspace, run.builder.workers)
    run.build(adapters, keep_going=True)
