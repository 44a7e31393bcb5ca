"""The paper's pipeline (its Figure 1), from samples to scores."""

from prefect import flow

from flows.cells import build_cells, plan_cells
from flows.config import StudyConfig, Until
from flows.execution import execute
from flows.preflight import plan_study
from flows.systems import baseline_systems, routed_systems
from tasks.adapters import announce_training


@flow(name="study", persist_result=False)
def study(config: StudyConfig, workspace: str = "workspace", until: Until | None = None) -> str:
    """Run a study, reusing whatever the workspace already holds. Returns the execution's `run_id`."""
    plan = plan_study(config, until)
    cells = plan_cells(plan)
    systems = [*routed_systems(plan, cells), *baseline_systems(plan)]
    adapters = [entry for system in systems for entry in system.adapters()]

    with execute("study", plan.config, workspace) as run:
        build_cells(run, cells)  # samples, hidden states, vectors, partitions
        if until != "partition":
            announce_training(run.builder.outdated(adapter for adapter, _ in adapters), run.workspace)
            run.stage(adapters)  # a LoRA a cluster, and the baselines'
            run.stage((system.scores, system.columns) for system in systems)  # answers, scores
    return run.record.run_id
