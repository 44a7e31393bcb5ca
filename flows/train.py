"""The engineer's flow: a study with one cell, scored as it will be served, and its bundle."""

from prefect import flow

from flows.config import StudyConfig
from flows.export import export
from flows.preflight import check_training
from flows.study import study


@flow(name="train", flow_run_name="{config.name}", persist_result=False)
def train(config: StudyConfig, out: str, workspace: str = "workspace", examples: int = 0) -> str:
    """Returns the study's `run_id`. `train_config` makes a config from files and a model."""
    check_training(config, out, workspace)
    run_id = study(config, workspace)
    export(out, workspace, run=config.name, examples=examples)
    return run_id
