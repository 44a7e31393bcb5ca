"""What a study would do and take, from its steps' keys. No weight is loaded and nothing is written."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flows.auto import choose_settings
from flows.config import StudyConfig, Until
from flows.graph import Graph
from flows.planning.disk import DiskEstimate
from flows.planning.plan import Plan, settle, uses_vllm
from flows.systems import System
from router_core.backbone.config import ModelConfig
from router_core.backbone.resolve import resolve_model
from router_core.errors import Unavailable
from router_core.vllm.process import find_vllm
from storage.workspace import Workspace
from tasks.engine.step import Step, with_inputs
from tasks.stages.data.samples import Samples
from tasks.stages.partition.choices import Choice

_UNKNOWN = "unknown"
_TYPICAL_DEPTH, _TYPICAL_ROWS = 32, 10_000  # they shape a sketch, whose sizes are not shown
_ORDER = (
    "samples",
    "omissions",
    "tags",
    "states",
    "targets",
    "funnel",
    "vectors",
    "reduced",
    "choice",
    "partition",
    "head",
    "points",
    "adapter",
    "answers",
    "verdicts",
    "scores",
)


@dataclass(frozen=True)
class Forecast:
    """None stands for what cannot be known."""

    stages: list[dict[str, Any]]
    adapters: list[dict[str, Any]]
    unknown: list[str]
    """What is out of reach and would stop the study, and what only the run can choose."""


def forecast(config: StudyConfig, workspace: str, until: Until | None) -> Forecast:
    space, unknown = Workspace.at(workspace), []
    try:
        plan, settled = settle(config, until), True
    except Unavailable as error:
        plan, settled, unknown = _sketch(config, until), False, _out_of_reach(config, until) or [str(error)]
    if uses_vllm(config, until):
        unknown += _fault(partial(find_vllm, config.vllm))

    choices: list[Choice] = []

    def decide(choice: Choice) -> str | None:
        choices.append(choice)
        if choice.artifact(space).is_intact():
            return choice.load(space)["value"]
        unknown.append(f"The run chooses its {choice.setting}. These counts assume the middle candidate.")
        return None

    plan = choose_settings(plan, decide)
    graph = Graph.of(plan, until)
    steps = with_inputs([*([plan.omissions(until is None)] if settled else []), *choices, *graph.goals])
    # Keys hash the data and the models. Without them nothing is known about a workspace that holds anything.
    to_build = _to_build(steps, space) if settled or not space.names_in("artifacts") else None
    footprint = DiskEstimate(plan, settled)

    def counts(group: Iterable[Step]) -> dict[str, Any]:
        keys = {step.key for step in group}
        fresh = None if to_build is None else len(keys & to_build)
        return {"tasks": len(keys), "cached": None if fresh is None else len(keys) - fresh, "to build": fresh}

    stages = []
    for stage in (*_ORDER, "all"):
        if group := [step for step in steps.values() if stage in (step.stage, "all")]:
            sizes = [footprint.of(step) for step in group]
            disk = None if None in sizes else round(sum(filter(None, sizes)) / 1e9, 3)
            stages.append({"stage": stage, **counts(group), "disk GB": disk})
    return Forecast(
        stages, _adapter_rows(graph.systems, counts, settled or config.experts.steps is not None), unknown
    )


def _adapter_rows(
    systems: list[System], counts: Callable[[Iterable[Step]], dict[str, Any]], steps_known: bool
) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for system in systems:
        for adapter, columns in system.adapters():
            groups[columns.get("representation", columns["system"]), columns["regime"]].append(adapter)
    if groups:
        groups["all", ""] = [adapter for group in groups.values() for adapter in group]
    rows = []
    for (name, regime), group in groups.items():
        found, steps = counts(group), sum({adapter.key: adapter.steps for adapter in group}.values())
        rows.append(
            {
                "system": name,
                "regime": regime,
                "adapters": found.pop("tasks"),
                **found,
                "steps": steps if steps_known else None,
            }
        )
    return rows


def _to_build(steps: dict[str, Step], workspace: Workspace) -> set[str]:
    """An upper bound: what follows a rebuilt artifact is kept if that comes out the same."""
    keys: set[str] = set()
    for key, step in steps.items():
        if step.evictable:
            continue
        stale = any(needed.key in keys and not needed.evictable for needed in step.inputs)
        if stale or not (step.artifact(workspace).exists() and step.is_final(workspace)):
            keys |= {key, *(s.key for s in step.inputs if s.evictable and not _is_there(s, workspace))}
    return keys


def _is_there(step: Step, workspace: Workspace) -> bool:
    return step.artifact(workspace).is_intact() and all(
        part.artifact(workspace).exists() for part in step.parts(workspace)
    )


def _sketch(config: StudyConfig, until: Until | None) -> Plan:
    """A plan with the study's shape, for want of its data or its models."""
    samples = Samples(
        {s.name: s for s in config.sources}, {s.name: _UNKNOWN for s in config.sources}, config.seed
    )
    categories = config.tagger.names() if config.tagger.enabled else None
    judged = until is None and config.judge.available
    layers = config.layers_of(_TYPICAL_DEPTH)
    return Plan(
        config, samples, layers, config.partition.ks(_TYPICAL_ROWS), _TYPICAL_ROWS, categories, judged
    )


def _out_of_reach(config: StudyConfig, until: Until | None) -> list[str]:
    endpoints = [config.tagger] if until else [config.tagger, config.judge]
    models: list[ModelConfig] = [config.backbone, *([config.encoder] if config.needs_encoder else [])]
    models += [ModelConfig(model=e.model, revision=e.revision) for e in endpoints if e.launched]
    checks: list[Callable[[], object]] = [source.digest for source in config.sources]
    checks += [partial(resolve_model, model) for model in dict.fromkeys(models)]
    return [fault for check in checks for fault in _fault(check)]


def _fault(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except Unavailable as error:
        return [str(error)]
    return []
