"""Write a study's experts as a bundle. This needs the workspace and the model, but no data file."""

import logging
import os
from pathlib import Path
from typing import Any

from flows.config import recorded_config
from flows.planning.checks import check_servable
from router_core.bundle.manifest import BASE, Trunk
from router_core.bundle.naming import cluster_titles
from router_core.errors import InputError
from router_core.evaluation.profiles import ScoredAnswers, profile_experts, score_experts
from router_core.evaluation.selection import SINGLE_ADAPTER
from storage.artifacts import Artifact
from storage.ledgers import first_ledger
from storage.runs import RecordedRun, find_study
from storage.tables import read_samples, read_table
from storage.workspace import Workspace
from tasks.stages.bundle import (
    BundleExpert,
    BundleRouter,
    assemble_bundle,
    check_built_from,
    intact,
    with_typical_first,
)
from tasks.stages.experts.budget import Placement
from tasks.stages.experts.given_bundle import BundleRoutes
from tasks.stages.trunk import TRUNK

logger = logging.getLogger(__name__)

_SELECTORS = ("representation", "layer", "k", "regime")
Entry = dict[str, Any]  # an artifact in a run's record: its stage, its key and its SQL columns


def export(
    out: str | os.PathLike[str],
    workspace: str = "workspace",
    *,
    run: str | None = None,
    representation: str | None = None,
    layer: int | None = None,
    k: int | None = None,
    regime: str | None = None,
    examples: int = 0,
) -> None:
    """`run` is a run's id, or a name for the latest run with that name.

    The other options select the experts. Give only those that the study has several values of.
    """
    space = Workspace.open(workspace)
    study = find_study(space, run)
    recorded = study.run["config"]
    config = recorded_config(recorded).resolve()
    adapters = _select_adapters(study, (representation, layer, k, regime))
    selected, fallback = next(iter(adapters.values())), config.routing.fallback or BASE
    check_servable([selected["representation"]])

    clusters = [f"c{cluster}" for cluster in range(selected["k"])]
    general = dict.fromkeys(
        name for name in (TRUNK, fallback) if name in adapters or name == fallback != BASE
    )
    expert_ids = [*clusters, *general]
    if missing := [expert_id for expert_id in expert_ids if expert_id not in adapters]:
        raise InputError(
            f"The run {config.name!r} has not finished training {', '.join(missing)} (its state is "
            f"{study.run['state']}), so there is no whole bundle to export. Run it again to train the rest."
        )

    def artifacts(stage: str, **columns: Any) -> list[Artifact]:
        entries = (e for e in study.artifacts if e["stage"] == stage and columns.items() <= e.items())
        return [intact(Artifact(space, stage, entry["key"])) for entry in entries]

    head, partition = (
        artifacts(stage, partition_id=selected["partition_id"])[0] for stage in ("head", "partition")
    )
    check_built_from(head, partition)
    expert_of = {row["sample_id"]: clusters[row["cluster"]] for row in read_table(partition, "assignments")}
    samples = read_samples(artifacts("samples")[0])
    train = [sample for sample in samples if sample.split == "train"]
    tags = {
        row["sample_id"]: row["topic"] for tagged in artifacts("tags") for row in read_table(tagged, "tags")
    }

    members = {i: [sample for sample in train if expert_of[sample.sample_id] == i] for i in clusters}
    members = with_typical_first(members, head, examples)
    titles = cluster_titles(members)
    routed = _scored_answers(space, study, system="routed", **{key: selected[key] for key in _SELECTORS})
    single = _scored_answers(space, study, system=SINGLE_ADAPTER, k=selected["k"])
    single = single or _scored_answers(space, study, system=SINGLE_ADAPTER, k=None)
    profiles = profile_experts(members, score_experts(samples, routed, single), tags, [*general])

    experts = []
    for expert_id in expert_ids:
        adapter = intact(Artifact(space, "adapter", adapters[expert_id]["key"]))
        for source in (partition, *artifacts("adapter", expert=TRUNK)[:1]):
            check_built_from(adapter, source)
        questions = [sample.question for sample in members.get(expert_id, [])[:examples]]
        experts.append(BundleExpert(expert_id, titles.get(expert_id, "general"), adapter, questions))

    # The encoder's plugin experts are above a layer too, but its router reads none.
    name = selected["representation"]
    routing_layer = None if name == "encoder" else selected["layer"]
    first_block = Placement(selected["regime"], selected["layer"]).first_block
    trunk = Trunk(expert=TRUNK, first_branch_block=first_block) if TRUNK in adapters else None
    router = BundleRouter(
        config.backbone, config.encoder, head, name, routing_layer, clusters, fallback, trunk, config.turns
    )
    ledger = first_ledger(recorded, samples, expert_of).to_file()
    manifest = assemble_bundle(Path(out), router, experts, ledger, profiles)
    written = ", ".join(expert.name for expert in manifest.experts)
    logger.info("Wrote the bundle %s with the experts %s.", os.fspath(out), written)


def _scored_answers(space: Workspace, study: RecordedRun, **columns: Any) -> ScoredAnswers:
    """A system's test answers. Empty if the run has none, because a bundle does not need them."""
    for entry in study.artifacts:
        matches = entry["stage"] == "scores" and all(entry.get(key) == columns[key] for key in columns)
        if matches and (scores := Artifact(space, "scores", entry["key"])).is_intact():
            return {row["sample_id"]: row for row in read_table(scores, "answers")}
    return {}


def _select_adapters(study: RecordedRun, wanted: tuple[Any, ...]) -> dict[str, Entry]:
    """The finished adapters of the one routed system that matches, by expert id."""
    name, systems = study.run["run"], dict[tuple[Any, ...], dict[str, Entry]]()
    for entry in study.artifacts:
        if entry["stage"] == "adapter" and entry["system"] == "routed":
            systems.setdefault(tuple(entry[key] for key in _SELECTORS), {})[entry["expert"]] = entry
    if any(entry["stage"] == BundleRoutes.stage for entry in study.artifacts):
        raise InputError(
            f"The run {name!r} retrained a bundle, and the workspace has only the adapters that changed. "
            "Use the bundle that it wrote."
        )
    if not systems:
        raise InputError(
            f"The run {name!r} has no routed experts (its state is {study.run['state']}). "
            "Run it to its end first."
        )
    matching = [
        found for found in systems if all(w in (None, value) for w, value in zip(wanted, found, strict=True))
    ]
    if len(matching) != 1:
        flags = (
            " ".join(
                f"--{key} {value}" for key, value in zip(_SELECTORS, found, strict=True) if value is not None
            )
            for found in matching or systems
        )
        raise InputError(
            "\n  ".join([f"{len(matching)} sets of experts in {name!r} match. Choose one:", *flags])
        )
    return systems[matching[0]]
