"""The paper's pipeline (its Figure 1), from samples to scores."""

from prefect import flow

from flows.cells import build_cells, plan_cells
from flows.config import StudyConfig, Until
from flows.execution import execute
from flows.labels import check_judge, plan_tags
from flows.preflight import plan_study
from flows.systems import baseline_systems, routed_systems
from tasks.adapters import announce_training
from tasks.partition import Points


@flow(name="study", persist_result=False)
def study(config: StudyConfig, workspace: str = "workspace", until: Until | None = None) -> str:
    """Run a study, reusing whatever the workspace already holds. Returns the execution's `run_id`."""
    plan = plan_study(config, until)
    cells = plan_cells(plan)
    systems = [*routed_systems(plan, cells), *baseline_systems(plan)]
    adapters = [entry for system in systems for entry in system.adapters()]

    with execute("study", config.name, plan.config, workspace) as run:
        check_judge([system.scores.verdicts for system in systems], run.workspace)
        run.stage((step, {}) for step in (plan.samples, *plan_tags(plan)))  # samples, topics
        build_cells(run, cells)  # hidden states, vectors, partitions
        run.stage((Points(cell.partition.reduced), cell.partition.columns) for cell in cells)  # the maps
        if until != "partition":
            announce_training(run.builder.outdated(adapter for adapter, _ in adapters), run.workspace)
            run.stage(adapters)  # a LoRA a cluster, and the baselines'
            run.stage((system.scores, system.columns) for system in systems)  # answers, verdicts, scores
    return run.record.run_id
