"""The engineer's flow: a study with one cell, scored as it will be served, and its bundle."""

from flows.config import StudyConfig
from flows.export import export
from flows.planning.plan import check_training
from flows.runtime.flow import managed_flow
from flows.study import study


@managed_flow("train", run_name="{config.name}")
def train(config: StudyConfig, out: str, workspace: str = "workspace", examples: int = 0) -> str:
    """Returns the study's `run_id`. `train_config` makes a config from files and a model."""
    check_training(config, out, workspace)
    run_id = study(config, workspace)
    export(out, workspace, run=config.name, examples=examples)
    return run_id
