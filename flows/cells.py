"""The cells of a study's grid: a representation at a layer, in K clusters."""

from collections.abc import Iterator

from flows.execution import Execution
from flows.preflight import Plan
from tasks.funnel import TrainedFunnel
from tasks.head import Head
from tasks.partition import Partition, Reduced
from tasks.states import States
from tasks.vectors import EncodedVectors, PooledVectors, Vectors


def plan_cells(plan: Plan) -> list[Head]:
    """Each cell as its last step: vectors, then L2 and UMAP, K-means, and the head compiled from that."""
    config = plan.config
    return [
        Head.of(
            Partition(Reduced(vectors, config.partition.reduction(), config.seed), k),
            config.routing.false_alarms,
        )
        for vectors in _representations(plan)
        for k in plan.ks
    ]


def build_cells(run: Execution, cells: list[Head]) -> None:
    vectors = [cell.vectors for cell in cells]
    run.stage((v, {}) for v in vectors if isinstance(v, EncodedVectors))  # a bad encoder fails early
    funnels = {v.funnel.key: v.funnel for v in vectors if isinstance(v, PooledVectors) and v.funnel}
    run.stage((funnel, {"layer": funnel.states.layer}) for funnel in funnels.values())
    run.stage((step, cell.partition.columns) for cell in cells for step in (cell.partition, cell))


def _representations(plan: Plan) -> Iterator[Vectors]:
    config = plan.config
    for representation in config.representations:
        if representation == "encoder":
            yield EncodedVectors(plan.samples, config.encoder)
            continue
        for layer in plan.layers:
            states = States(plan.samples, config.backbone, layer)
            funnel = TrainedFunnel(states, config.funnel, config.seed) if representation == "funnel" else None
            yield PooledVectors(states, representation, funnel)
