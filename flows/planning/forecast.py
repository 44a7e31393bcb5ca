"""What `plan` prints: the tasks that a study would run, their disk space and memory. Nothing is written."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flows.config import StudyConfig, Until
from flows.planning.disk import DiskEstimate
from flows.planning.draft import draft_pipeline, to_build
from flows.planning.memory_forecast import MemoryForecast, memory_forecast
from flows.planning.plan import Plan, make_plan, needs_encoder, uses_vllm
from router_core.backbone.config import ModelConfig
from router_core.backbone.resolve import resolve_model
from router_core.errors import Unavailable
from router_core.vllm.process import find_vllm
from storage.workspace import Workspace
from tasks.engine.step import Step, with_inputs
from tasks.stages.data.samples import Samples
from tasks.stages.experts.systems import System

_UNKNOWN = "unknown"
_TYPICAL_DEPTH, _TYPICAL_ROWS = 32, 10_000  # only to count tasks when the model or data is unavailable
_ORDER = (
    "samples",
    "omissions",
    "tags",
    "finder",
    "states",
    "targets",
    "funnel",
    "pooler",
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
    "compute",
)


@dataclass(frozen=True)
class Forecast:
    """A value is None where it cannot be known."""

    stages: list[dict[str, Any]]
    adapters: list[dict[str, Any]]
    unknown: list[str]
    """Why values are unknown: a file or model is unavailable, or only the run can choose a setting."""
    memory: MemoryForecast


def forecast(
    config: StudyConfig,
    workspace: str,
    until: Until | None,
    gpu_gb: float | None = None,
    seconds: float | None = None,
) -> Forecast:
    space, unknown = Workspace.at(workspace), []
    try:
        plan, resolved = make_plan(config, until), True
    except Unavailable as error:
        plan, resolved = _sketch(config.resolve(), until), False
        unknown = _unavailable(plan.config, until) or [str(error)]
    if uses_vllm(config, until):
        unknown += _fault(partial(find_vllm, config.vllm))

    study, choices, undecided = draft_pipeline(replace(plan, seconds=seconds), space)
    unknown += [f"The run chooses its {c.setting}. These counts assume a typical value." for c in undecided]
    unknown += ["These counts leave out the time limit, which only the run can apply."] if seconds else []
    goals = [*([plan.omissions(plan.learns_answers)] if resolved else []), *choices, *study.goals]
    steps = with_inputs(goals)
    # Keys depend on the data and the models. Without those we cannot tell what a workspace has cached.
    waiting = to_build(goals, space).keys() if resolved or not space.names_in("artifacts") else None
    disk_estimate = DiskEstimate(plan, resolved)

    def counts(group: Iterable[Step]) -> dict[str, Any]:
        keys = {step.key for step in group}
        fresh = None if waiting is None else len(keys & waiting)
        return {"tasks": len(keys), "cached": None if fresh is None else len(keys) - fresh, "to build": fresh}

    stages = []
    for stage in (*_ORDER, "all"):
        if group := [step for step in steps.values() if stage in (step.stage, "all")]:
            sizes = [disk_estimate.of(step) for step in group]
            disk = None if None in sizes else round(sum(filter(None, sizes)) / 1e9, 3)
            stages.append({"stage": stage, **counts(group), "disk GB": disk})
    steps_known = resolved or bool(config.experts.steps or config.experts.total_steps)
    adapters = _adapter_rows(study.systems, counts, steps_known)
    return Forecast(stages, adapters, unknown, memory_forecast(plan, config, resolved, gpu_gb))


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


def _sketch(config: StudyConfig, until: Until | None) -> Plan:
    """A plan with the study's shape, for when its data or its models are unavailable."""
    samples = Samples(
        {s.name: s for s in config.sources},
        {s.name: _UNKNOWN for s in config.sources},
        config.seed,
        "conversations",
    )
    categories = config.tagger.names() if config.tagger.enabled else None
    judge = config.judge if until is None and config.judge.available else None
    layers = config.layers_of(_TYPICAL_DEPTH)
    ks = config.partition.ks(_TYPICAL_ROWS, config.presets.largest_k)
    return Plan(
        config, until, samples, _TYPICAL_ROWS, layers, ks, categories, judge, _TYPICAL_ROWS, _TYPICAL_ROWS
    )


def _unavailable(config: StudyConfig, until: Until | None) -> list[str]:
    endpoints = [config.tagger] if until else [config.tagger, config.judge]
    models: list[ModelConfig] = [config.backbone, *([config.encoder] if needs_encoder(config) else [])]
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
