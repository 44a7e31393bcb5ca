"""Build the pipeline's steps, one stage after another. Each step's inputs are built on demand."""

from collections.abc import Sequence

from flows.pipeline import pipeline
from flows.planning.plan import Plan
from flows.planning.steps import Steps
from flows.runtime.run import Run
from flows.runtime.timing import Goals, TimedRun
from router_core.bundle.manifest import CONFIDENCE
from router_core.data.omissions import announce
from tasks.engine.step import with_inputs
from tasks.stages.bundle import files_of
from tasks.stages.evaluation.confidence import Confidence
from tasks.stages.evaluation.verdicts import check_judge
from tasks.stages.partition.clusters import Partition, warn_of_catch_all
from tasks.stages.partition.head import FitHeadToClusters
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.vectors import Vectors


def build_study(run: Run, plan: Plan, later: Goals = lambda steps: ()) -> Steps:
    """`later` are the steps that the caller may go on to build. They count in the run's estimate."""
    build_samples(run, plan, plan.learns_answers)
    steps = build_trunk(run, plan, lambda steps: [*steps.goals, *later(steps)])
    build_routers(run, steps.partitions, steps.heads)
    for head in steps.heads:
        if head.vectors.representation in plan.config.routed:
            warn_of_catch_all(head.partition, run.workspace)
    run.build(steps.maps)
    run.build(steps.adapters, keep_going=True)  # so that the systems without a failed one are still scored
    run.build(steps.scores)
    run.build(steps.compute)
    return steps


def build_trunk(run: Run, plan: Plan, goals: Goals) -> Steps:
    """Estimate the time of the `goals`, make the pipeline's choices, and build its trunk, if it has one."""
    timed = TimedRun(run, plan, goals)
    draft = timed.draft.steps

    # A bad judge, tagger or encoder must fail before the trunk is trained.
    run.record_plan(goals(draft))
    check_judge((scores.verdicts for scores, _ in draft.scores), run.workspace)
    run.build(draft.tags)
    if draft.trunk:
        run.build(step for step in with_inputs(draft.heads).values() if isinstance(step, EncodedVectors))

    steps = pipeline(plan, timed.decide)
    run.record_plan(goals(steps), plan.recorded_config(steps.training))
    if steps.trunk:
        run.build_aside([steps.trunk])  # SQL shows it later, as part of each system that has it
    return steps


def build_samples(run: Run, plan: Plan, learns_answers: bool) -> None:
    """Also warns about the rows that are skipped or truncated."""
    omissions = plan.omissions(learns_answers)
    run.build([plan.samples, omissions])
    plan.samples.check_stored(run.workspace)
    announce(omissions.load(run.workspace))
    if replaced := plan.samples.revision.replaced:
        (old, new), origins = replaced[0], plan.samples.origins()
        before, after = (", ".join(origins[row.sample_id]) for row in (old, new))
        run.note(
            "replaced",
            f"{len(replaced)} rows are left out, because another answer to the same prompt replaces theirs. "
            f"For {old.question[:60]!r}, that of {after} replaces that of {before}.",
        )


def build_confidence(run: Run, step: Confidence, system: str) -> dict[str, bytes]:
    """The bundle's file for `answer_confidence`, or else a note on why it has none."""
    run.record_plan([step])
    run.build([(step, {"system": system})])
    if reason := step.why_not(run.workspace):
        run.note("no_confidence", f"Replies have no `answer_confidence`, because {reason}.")
    return files_of(step.artifact(run.workspace), CONFIDENCE)


def build_poolers(run: Run, vectors: Sequence[Vectors]) -> None:
    run.build(step for step in vectors if isinstance(step, EncodedVectors))  # so a bad encoder fails early
    trained = {step.trained.key: step.trained for step in vectors if step.trained}
    run.build((step, {"layer": step.states.layer, "seed": step.seed}) for step in trained.values())


def build_routers(run: Run, partitions: Sequence[Partition], heads: Sequence[FitHeadToClusters]) -> None:
    build_poolers(run, [partition.vectors for partition in partitions])
    run.build([*((p, p.columns) for p in partitions), *((head, head.partition.columns) for head in heads)])
