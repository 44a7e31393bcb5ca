"""`layers: auto` and `partition.k: auto`: from a plan with candidates to one with their winners."""

from collections.abc import Callable
from statistics import median_low

from flows.cells import plan_cells, plan_targets, plan_vectors
from flows.planning.plan import Plan
from router_core.pooling.config import Representation
from tasks.stages.partition.choices import Choice, KChoice, LayerChoice

# Gives a choice's outcome, or None if that is not known yet.
Decide = Callable[[Choice], str | None]


def choose_settings(plan: Plan, decide: Decide) -> Plan:
    """One layer and one K serve all representations, so that they stay comparable."""
    return choose_k(choose_layer(plan, decide), decide)


def choose_layer(plan: Plan, decide: Decide) -> Plan:
    if plan.config.layers != "auto":
        return plan
    lead, middle = _lead(plan.config.representations), median_low(plan.layers)
    layers = {layer: plan_vectors(plan, lead, layer, plan.seeds[0]) for layer in plan.layers}
    return plan.at_layer(int(decide(LayerChoice(layers, plan_targets(plan, middle))) or middle))


def choose_k(plan: Plan, decide: Decide) -> Plan:
    config = plan.config
    if config.partition.k != "auto":
        return plan
    spaces = {cell.vectors.name: cell.partition.reduced for cell in plan_cells(plan)}
    routed = {name: space for name, space in spaces.items() if space.vectors.representation in config.routed}
    deciding = _lead(config.routed or config.representations)
    lead = next(space for space in spaces.values() if space.vectors.representation == deciding)
    return plan.at_k(
        int(decide(KChoice(lead, routed, plan.ks, config.partition.min_rows)) or median_low(plan.ks))
    )


def _lead(representations: list[Representation]) -> Representation:
    """The one that decides: the Funnel, else the first that reads the backbone."""
    return min(representations, key=lambda name: (name != "funnel", name == "encoder"))
