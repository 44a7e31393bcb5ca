"""Route to adapters that exist already, from how well each answers the training questions."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from flows.auto import choose_layer
from flows.cells import build_samples, build_vectors, plan_vectors
from flows.config import StudyConfig
from flows.labels import check_judge
from flows.planning.plan import Plan, check_out, plan_without_clusters
from flows.runtime.flow import managed_flow
from flows.runtime.run import execute
from flows.systems import system_of
from router_core.bundle.packing import ExpertFolder
from router_core.data.sample import Split
from router_core.errors import InputError
from storage.workspace import Workspace
from tasks.stages.bundle import RouterParts
from tasks.stages.evaluation.feedback import (
    Feedback,
    FitHeadToScores,
    PickedScores,
    Policy,
    RepresentationChoice,
)
from tasks.stages.experts.adapters import ImportedAdapter
from tasks.stages.experts.subsets import Subset
from tasks.stages.pooling.vectors import novelty_vectors


@managed_flow("adopt", run_name="{config.name}")
def adopt(config: StudyConfig, adapters: list[str], out: str, workspace: str = "workspace") -> str:
    """Each adapter is a PEFT folder or a Hub id, or `NAME=` and one of those. Returns the `run_id`."""
    plan, given = plan_adoption(config, adapters, out, workspace)

    with execute("study", config.name, plan.config, workspace, plan.config.compute) as run:
        build_samples(run, plan, replies=False)
        plan = choose_layer(plan, run.decide)
        train, test = _feedback(plan, given, "train"), _feedback(plan, given, "test")
        heads = _heads(plan, train)
        run.expect([*heads.values(), *test.values()], plan.config)
        check_judge([scores.verdicts for scores in train.values()], run.workspace)
        build_vectors(run, [head.vectors for head in heads.values()])

        name = next(iter(heads))
        if len(heads) > 1:
            name = run.decide(RepresentationChoice(heads, _feedback(plan, given, "validation")))
        head, layer = heads[name], heads[name].vectors.layer
        plugin = layer is not None and all(adapter.first_block > layer for adapter in given.values())
        place = {"regime": "plugin" if plugin else "all_layers"}
        cell = {
            "partition_id": f"feedback-{head.key[:6]}",
            "representation": name,
            "layer": layer,
            "k": len(given),
        }
        picked = [PickedScores(policy, head, test, config.seed) for policy in get_args(Policy)]
        run.stage([(head, cell)])
        run.stage((scores, {"system": f"adapter {given[i].name}", **place}) for i, scores in test.items())
        run.stage(
            (s, {"system": s.policy, **place, **(cell if s.policy == "routed" else {})}) for s in picked
        )
        _write(plan, head, given, Path(out), run.workspace)
    return run.record.run_id


def plan_adoption(
    config: StudyConfig, adapters: list[str], out: str, workspace: str
) -> tuple[Plan, dict[str, ImportedAdapter]]:
    """The plan, and the adapters by their id in the bundle."""
    check_out(out, workspace)
    if len(adapters) < 2:
        raise InputError(f"Routing needs at least 2 adapters to choose from, not {len(adapters)}.")
    plan = plan_without_clusters(config)
    if len(config.representations) > 1 and all(row.split != "validation" for row in plan.samples.rows):
        raise InputError(
            "No row is in the validation split, which chooses the representation. Name just one."
        )
    given: dict[str, ImportedAdapter] = {}
    for number, text in enumerate(adapters):
        named = None if Path(text).is_dir() else re.fullmatch(r"([\w -]+)=(.+)", text)
        name, place = named.groups() if named else (Path(text).resolve().name, text)
        adapter = ImportedAdapter.of(place, name, plan.config.backbone)
        for other in given.values():
            if other.digest == adapter.digest:
                raise InputError(f"The adapters {other.place!r} and {place!r} are the same. Leave one out.")
            if other.name == name:
                raise InputError(f"Two adapters are named {name!r}. Name each, as in NAME={place}.")
        given[f"c{number}"] = adapter
    return plan, given


def _feedback(plan: Plan, given: dict[str, ImportedAdapter], split: Split) -> Feedback:
    everything = Subset(plan.samples)
    return {
        expert: system_of(plan, {}, f"{adapter.name} {split}", {expert: (everything, adapter)}, split).scores
        for expert, adapter in given.items()
    }


def _heads(plan: Plan, train: Feedback) -> dict[str, FitHeadToScores]:
    config = plan.config
    vectors = (plan_vectors(plan, name, plan.layers[0], plan.seeds[0]) for name in config.representations)
    return {
        v.representation: FitHeadToScores(v, novelty_vectors(v), config.routing.false_alarms, train)
        for v in vectors
    }


def _write(
    plan: Plan, head: FitHeadToScores, given: dict[str, ImportedAdapter], out: Path, workspace: Workspace
) -> None:
    router = RouterParts.of(plan.config.backbone, plan.config.encoder, head.vectors, head.artifact(workspace))
    with ExitStack() as stack:
        experts = [
            ExpertFolder(expert, adapter.name, stack.enter_context(adapter.artifact(workspace).on_disk()))
            for expert, adapter in given.items()
        ]
        router.write(out, experts, list(given), fallback=list(given)[head.fallback(workspace)])
