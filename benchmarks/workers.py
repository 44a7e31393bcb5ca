"""Time the trunk with one worker and with several, each with one thread, and compare their losses."""

import argparse
import os
from dataclasses import replace
from tempfile import TemporaryDirectory

from flows.config import StudyConfig
from flows.planning.plan import plan_study
from flows.runtime.flow import managed_flow
from storage.workspace import Workspace
from tasks.engine.builder import Builder
from tasks.engine.config import ComputeConfig
from tasks.engine.workers import Workers
from tasks.stages.trunk import Trunk


@managed_flow("workers")
def compare(data: str, model: str, dtype: str, count: int, steps: int, rounds: int) -> None:
    """The two take turns. A round continues the trunk, validates it and saves it."""
    source = {"path": data, "limit": 1000}
    backbone = {"model": model, "dtype": dtype}
    config = {"backbone": backbone, "sources": [source], "experts": {"learning_rate": 1e-3}}
    plan = plan_study(StudyConfig.parse(config), None)
    trunk = Trunk(plan.samples, plan.config.backbone, plan.training.lora, 1, 0)
    with (
        TemporaryDirectory() as folder,
        Workers(ComputeConfig()) as one,
        Workers(ComputeConfig(workers=count)) as team,
    ):
        sides = [Builder(Workspace.create(f"{folder}/{w.count}"), w, lambda task: None) for w in (one, team)]
        for number in range(rounds + 1):  # the first one loads the model
            step, seconds = replace(trunk, steps=1 + number * steps), []
            for side in sides:
                side.build([step])
                side.raise_failures()
                seconds.append(step.artifact(side.workspace).manifest()["seconds"])
            if number:
                alone, shared = seconds
                print(f"{steps} steps: {alone:.1f} s and {shared:.1f} s, {alone / shared:.2f} times as fast")
        losses = [trunk.history(side.workspace).losses for side in sides]
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(*losses, strict=True)):.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    if os.environ.get("OMP_NUM_THREADS") != "1":
        parser.error("set OMP_NUM_THREADS=1")
    compare(given.data, given.model, given.dtype, given.workers, given.steps, given.rounds)


if __name__ == "__main__":
    main()
