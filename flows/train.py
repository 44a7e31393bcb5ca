"""The engineer's flow: run the pipeline for one set of experts, and write them as a bundle."""

import logging
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt

from flows.config import StudyConfig, TrainConfig
from flows.planning.checks import check_one_bundle, check_out, warn_of_retrain_settings
from flows.planning.from_bundle import open_source
from flows.planning.plan import Plan, plan_study
from flows.planning.retraining import Retraining, plan_retraining
from flows.quality_check import check_comparable, comparison_steps, publish_checked
from flows.retraining import retrain
from flows.runtime.building import build_confidence, build_study
from flows.runtime.flow import managed_flow
from flows.runtime.run import Run, start_run
from flows.shipping import confidence_of, shipping_steps, ships_experts, the_experts, the_one_adapter
from flows.unchanged import written_bundle
from router_core.bundle.folder import Bundle
from router_core.bundle.publishing import publish
from router_core.durations import parse_duration
from router_core.errors import InputError
from router_core.evaluation.selection import SINGLE_ADAPTER

logger = logging.getLogger(__name__)


@managed_flow("train", run_name="{config.name}")
def train(
    config: TrainConfig,
    out: str,
    workspace: str = "workspace",
    examples: NonNegativeInt = 0,
    from_bundle: str | None = None,
    force: bool = False,
    time: str | None = None,
) -> str:
    """Write a bundle to `out`, and return the run's id. `train_config` makes a config from data files.

    Args:
        config: The base model, the data and the settings.
        out: The folder to write the bundle to.
        workspace: The folder or s3:// URL for results and cached work.
        examples: How many training questions per expert to copy into the bundle.
        from_bundle: Retrain this bundle, and keep its router and names. It may be the same as `out`.
        force: Replace the bundle at `out` without comparing the two.
        time: The most time to spend, such as 30m or 2h. A later run with more time goes on from there.
    """
    if from_bundle and examples:
        logger.warning("--from keeps the bundle's own examples, so it ignores --examples.")
    job = plan_training(config, out, workspace, from_bundle, force, time)
    plan = job.plan if isinstance(job, Retraining) else job
    # SQL shows its results as those of a study.
    with start_run(
        "study", plan.config.name, plan.recorded_config(), workspace, plan.config.compute, out
    ) as run:
        if isinstance(job, Retraining):
            written = retrain(run, job, out, force)
        else:
            written = _train_afresh(run, plan, out, examples, force)
        run.record_written(written_bundle(written, examples))
        names = ", ".join(expert.name for expert in written.manifest.experts)
        logger.info("Wrote the bundle %s with the experts %s.", written.folder, names)
    return run.id


def _train_afresh(run: Run, plan: Plan, out: str, examples: int, force: bool) -> Bundle:
    compared = [] if force else comparison_steps(plan, out)
    steps = build_study(run, plan, lambda steps: [*shipping_steps(plan, steps), *compared])
    if of_experts := ships_experts(run.decide, plan, steps):
        trained, system = the_experts(run, plan, steps), "routed"
    else:
        trained, system = the_one_adapter(run, plan, steps), SINGLE_ADAPTER
    draft, scores = trained.draft(examples), steps.scores_of(system)
    draft = draft.with_files(build_confidence(run, confidence_of(plan, steps, of_experts), system))
    return publish(draft, Path(out), force=True) if force else publish_checked(run, plan, draft, scores, out)


def plan_training(
    config: StudyConfig,
    out: str,
    workspace: str,
    from_bundle: str | None = None,
    force: bool = False,
    time: str | None = None,
) -> Plan | Retraining:
    config, seconds = TrainConfig.parse(config), None if time is None else parse_duration(time)
    if from_bundle and seconds:
        raise InputError(
            "--time limits the training of a new trunk, and --from trains none. Leave out one of them."
        )
    if not from_bundle:
        check_one_bundle(config.resolve())
        warn_of_retrain_settings(config)
    check_out(out, workspace)
    source = open_source(from_bundle, out) if from_bundle else None
    job = (
        plan_retraining(config, source, workspace)
        if source
        else replace(plan_study(config, None), seconds=seconds)
    )
    if not force:
        check_comparable(job.plan if isinstance(job, Retraining) else job, out, workspace, source)
    return job
