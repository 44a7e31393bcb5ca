"""Train and score only the one adapter that `train` compares its experts with.

python -m benchmarks.one_adapter FILE WORKSPACE experts.total_steps=N [more settings]
"""

import sys

from flows.config import TrainConfig
from flows.config_file import train_config
from flows.planning.plan import plan_study
from flows.runtime.building import build_samples, build_trunk
from flows.runtime.flow import managed_flow
from flows.runtime.run import start_run
from router_core.evaluation.selection import SINGLE_ADAPTER
from storage.tables import read_table

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@managed_flow("one adapter", run_name="{config.name}")
def one_adapter(config: TrainConfig, workspace: str) -> None:
    plan = plan_study(config, None)
    with start_run("study", config.name, plan.recorded_config(), workspace, plan.config.compute) as run:
        build_samples(run, plan, plan.learns_answers)
        steps = build_trunk(run, plan, lambda steps: [steps.scores_of(SINGLE_ADAPTER)])
        scores = steps.scores_of(SINGLE_ADAPTER)
        run.build([(scores, {"system": SINGLE_ADAPTER})])
        print(*read_table(scores.artifact(run.workspace), "scores"), sep="\n")


if __name__ == "__main__":
    file, workspace, *settings = sys.argv[1:]
    one_adapter(train_config([file], _MODEL, settings, name="one-adapter"), workspace)
