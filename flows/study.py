"""The researcher's flow: run the pipeline for every combination of settings, and compare the results."""

from flows.config import StudyConfig, Until
from flows.planning.plan import plan_study
from flows.runtime.building import build_study
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run


@managed_flow("study", run_name="{config.name}")
def study(config: StudyConfig, workspace: str = "workspace", until: Until | None = None) -> str:
    """Run a study, reusing whatever the workspace already holds. Returns the run's id.

    Args:
        config: The model, the data and the settings to compare.
        workspace: The folder or s3:// URL for results and cached work.
        until: With `partition`, stop after clustering, and train no experts.
    """
    plan = plan_study(config, until)
    with start_run("study", config.name, plan.recorded_config(), workspace, plan.config.compute) as run:
        build_study(run, plan)
    return run.id
