"""The paper's pipeline (its Figure 1), from samples to scores."""

from prefect import flow

from flows.config import StudyConfig, Until
from flows.execution import execute
from flows.preflight import plan_study
from flows.systems import baseline_systems, routed_systems
from tasks.adapters import announce_training
from tasks.funnel import TrainedFunnel
from tasks.partition import Partition, Reduced
from tasks.states import States
from tasks.vectors import EncodedVectors, PooledVectors, Vectors


@flow(name="study", persist_result=False)
def study(config: StudyConfig, workspace: str = "workspace", until: Until | None = None) -> str:
    """Run a study, reusing whatever the workspace already holds. Returns the execution's `run_id`."""
    plan = plan_study(config, until)
    config, samples, seed = plan.config, plan.samples, config.seed

    vectors: list[Vectors] = []
    funnels = []
    for representation in config.representations:
        if representation == "encoder":
            vectors.append(EncodedVectors(samples, config.encoder))
            continue
        for layer in plan.layers:
            states = States(samples, config.backbone, layer)
            funnel = TrainedFunnel(states, config.funnel, seed) if representation == "funnel" else None
            vectors.append(PooledVectors(states, representation, funnel))
            funnels += [funnel] if funnel else []
    partitions = [
        Partition(Reduced(v, config.partition.reduction(), seed), k) for v in vectors for k in plan.ks
    ]

    with execute(config, workspace) as run:
        run.stage([(samples, {})])
        run.builder.build(v for v in vectors if isinstance(v, EncodedVectors))  # a bad encoder fails early
        run.stage((funnel, {"layer": funnel.states.layer}) for funnel in funnels)
        run.stage((partition, partition.columns) for partition in partitions)
        if until != "partition":
            systems = [*routed_systems(plan, partitions), *baseline_systems(plan)]
            adapters = [entry for system in systems for entry in system.adapters()]
            announce_training(run.builder.outdated(adapter for adapter, _ in adapters), run.workspace)
            run.stage(adapters)
            run.stage((system.scores, system.columns) for system in systems)
    return run.record.run_id
