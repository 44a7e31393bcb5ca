"""The engineer's flow: run the pipeline for one set of experts, and write them as a bundle."""

import logging

from pydantic import NonNegativeInt

from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.gate import destination
from flows.planning.checks import check_one_bundle, check_out, check_refused_folder, warn_of_retrain_settings
from flows.planning.plan import Plan, plan_study
from flows.planning.retraining import Retraining, plan_retraining
from flows.retraining import retrain
from flows.runtime.building import build_study
from flows.runtime.flow import managed_flow
from flows.runtime.run import Run, start_run
from flows.shipping import ship_single_adapter, ships_experts
from flows.unchanged import written_bundle

logger = logging.getLogger(__name__)


@managed_flow("train", run_name="{config.name}")
def train(
    config: TrainConfig,
    out: str,
    workspace: str = "workspace",
    examples: NonNegativeInt = 0,
    from_bundle: str | None = None,
    force: bool = False,
) -> str:
    """Write a bundle to `out`, and return the run's id. `train_config` makes a config from data files.

    Args:
        config: The base model, the data and the settings.
        out: The folder to write the bundle to.
        workspace: The folder or s3:// URL for results and cached work.
        examples: How many training questions per expert to copy into the bundle.
        from_bundle: Retrain this bundle, and keep its router and names. It may be the same as `out`.
        force: Replace the bundle at `out` even with a clearly worse one.
    """
    if from_bundle and examples:
        logger.warning("--from keeps the bundle's own examples, so it ignores --examples.")
    job = plan_training(config, out, workspace, from_bundle, force)
    plan = job.plan if isinstance(job, Retraining) else job
    # SQL shows its results as those of a study.
    with start_run(
        "study", plan.config.name, plan.recorded_config(), workspace, plan.config.compute, out
    ) as run:
        if isinstance(job, Retraining):
            place = retrain(run, job, out, force)
        else:
            place = _train_afresh(run, plan, out, workspace, examples, force)
        run.record_written(written_bundle(place, examples))
    return run.id


def _train_afresh(run: Run, plan: Plan, out: str, workspace: str, examples: int, force: bool) -> str:
    """Returns the folder that the bundle went to."""
    steps = build_study(run, plan)
    system = "routed" if ships_experts(run.decide, plan, steps) else "single_adapter"
    scores = next(scores for scores, columns in steps.scores if columns["system"] == system)
    place = out if force else destination(run, plan, scores, out)
    if system == "routed":
        export(place, workspace, run=run.id, examples=examples)
    else:
        ship_single_adapter(run, plan, steps, place, examples)
    return place


def plan_training(
    config: StudyConfig, out: str, workspace: str, from_bundle: str | None = None, force: bool = False
) -> Plan | Retraining:
    config = TrainConfig.parse(config)
    if not from_bundle:
        check_one_bundle(config.resolve())
        warn_of_retrain_settings(config)
    check_out(out, workspace)
    if not force:
        check_refused_folder(out, workspace)
    return plan_retraining(config, from_bundle, workspace) if from_bundle else plan_study(config, None)
