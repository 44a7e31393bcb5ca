"""The paper's pipeline (its Figure 1), from samples to scores."""

from flows.auto import choose_settings
from flows.cells import build_cells, build_samples
from flows.config import StudyConfig, Until
from flows.graph import Graph
from flows.labels import check_judge
from flows.planning.plan import plan_study
from flows.runtime.flow import managed_flow
from flows.runtime.run import execute
from tasks.stages.experts.estimate import announce_training


@managed_flow("study", run_name="{config.name}")
def study(config: StudyConfig, workspace: str = "workspace", until: Until | None = None) -> str:
    """Run a study, reusing whatever the workspace already holds. Returns the execution's `run_id`."""
    plan = plan_study(config, until)

    with execute("study", config.name, plan.config, workspace, plan.config.compute) as run:
        build_samples(run, plan, replies=until is None)
        plan = choose_settings(plan, run.decide)  # layers: auto, partition.k: auto
        graph = Graph.of(plan, until)
        adapters = [entry for system in graph.systems for entry in system.adapters()]
        run.expect(graph.goals, plan.config)
        check_judge([system.scores.verdicts for system in graph.systems], run.workspace)
        run.stage((step, {}) for step in graph.tags)  # topics
        build_cells(run, graph.cells, graph.sweep)  # hidden states, Funnels, vectors, partitions
        run.stage(graph.maps)
        announce_training(run.builder.outdated(a for a, _ in adapters), run.workspace, run.builder.workers)
        run.stage(adapters, keep_going=True)  # a LoRA a cluster, and the baselines'
        run.stage((system.scores, system.columns) for system in graph.systems)  # answers, verdicts, scores
    return run.record.run_id
