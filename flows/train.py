"""The engineer's flow: run the pipeline for one set of experts, and write them as a bundle."""

from flows.config import StudyConfig, TrainConfig
from flows.export import export
from flows.planning.checks import check_one_bundle, check_out
from flows.planning.plan import Plan, plan_study
from flows.runtime.building import build_study
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run
from flows.shipping import ship_single_adapter, ships_experts
from flows.unchanged import written_bundle


@managed_flow("train", run_name="{config.name}")
def train(config: TrainConfig, out: str, workspace: str = "workspace", examples: int = 0) -> str:
    """Write a bundle to `out`, and return the run's id. `train_config` makes a config from data files."""
    plan = plan_training(config, out, workspace)
    # SQL shows its results as those of a study.
    with start_run(
        "study", plan.config.name, plan.recorded_config(), workspace, plan.config.compute, out
    ) as run:
        steps = build_study(run, plan)
        if ships_experts(run.decide, plan, steps):
            export(out, workspace, run=run.id, examples=examples)
        else:
            ship_single_adapter(run, plan, steps, out, examples)
        run.record_written(written_bundle(out, examples))
    return run.id


def plan_training(config: StudyConfig, out: str, workspace: str) -> Plan:
    config = TrainConfig.parse(config)
    check_one_bundle(config)
    check_out(out, workspace)
    return plan_study(config, None, workspace)
