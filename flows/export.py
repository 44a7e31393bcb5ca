"""Write a study's experts as a bundle. This needs the workspace and the model, but no data file."""

import logging
import os
from pathlib import Path
from typing import Any

from safetensors.numpy import load

from flows.config import recorded_config
from flows.planning.checks import check_servable
from flows.shipping import router_of
from router_core.bundle.draft import Draft
from router_core.bundle.manifest import BASE, CONFIDENCE, NGRAMS
from router_core.bundle.publishing import publish
from router_core.errors import InputError
from router_core.evaluation.selection import SINGLE_ADAPTER
from router_core.pooling.ngrams import Ngrams
from router_core.retraining.forgetting import ngrams_of
from storage.artifacts import Artifact
from storage.ledgers import trained_with
from storage.runs import RecordedRun, find_study
from storage.tables import read_samples
from storage.workspace import Workspace
from tasks.stages.bundle import TrainedExperts, files_of, intact
from tasks.stages.evaluation.confidence import Confidence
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
    force: bool = False,
) -> None:
    """`run` is a run's id, or a name for the latest run with that name that did not stop at the partition.

    The other options select the experts. Give only those that the study has several values of.
    With `force`, another bundle at `out` is replaced.
    """
    space = Workspace.open(workspace)
    study = find_study(space, run, full=True)
    experts = _recorded_experts(space, study, _select_adapters(study, (representation, layer, k, regime)))
    draft = _without_rare_ngrams(experts.draft(examples), experts.samples)
    for entry in study.artifacts:  # only `train` calibrates, and it has one set of experts
        if entry["stage"] == Confidence.stage and entry["system"] == "routed":
            draft = draft.with_files(
                files_of(intact(Artifact(space, entry["stage"], entry["key"])), CONFIDENCE)
            )
    written = publish(draft, Path(out), force=force)
    names = ", ".join(expert.name for expert in written.manifest.experts)
    logger.info("Wrote the bundle %s with the experts %s.", os.fspath(out), names)


def _without_rare_ngrams(draft: Draft, samples: Artifact) -> Draft:
    """An earlier release's router has n-grams from which training text can be read."""
    if NGRAMS not in draft.files:
        return draft
    ngrams = Ngrams(**load(draft.files[NGRAMS]))
    return draft.with_files(ngrams_of(ngrams, read_samples(samples)))


def _recorded_experts(workspace: Workspace, study: RecordedRun, adapters: dict[str, Entry]) -> TrainedExperts:
    config, selected = recorded_config(study.run["config"]).resolve(), next(iter(adapters.values()))
    check_servable([selected["representation"]])

    def artifacts(stage: str, **columns: Any) -> list[Artifact]:
        entries = (
            e for e in study.artifacts if e["stage"] == stage and {c: e.get(c) for c in columns} == columns
        )
        return [Artifact(workspace, stage, entry["key"]) for entry in entries]

    router = router_of(config, artifacts("head", partition_id=selected["partition_id"])[0], selected)
    needed = {*router.clusters, router.fallback, TRUNK if router.trunk else BASE} - {BASE}
    if missing := sorted(needed - adapters.keys()):
        raise InputError(
            f"The run {config.name!r} has not finished training {', '.join(missing)} (its state is "
            f"{study.run['state']}), so there is no whole bundle to export. Run it again to train the rest."
        )
    scores = artifacts("scores", system="routed", **{key: selected[key] for key in _SELECTORS})
    rivals = [
        found for k in (selected["k"], None) for found in artifacts("scores", system=SINGLE_ADAPTER, k=k)
    ]
    return TrainedExperts(
        router=router,
        samples=artifacts("samples")[0],
        partition=artifacts("partition", partition_id=selected["partition_id"])[0],
        adapters={name: Artifact(workspace, "adapter", entry["key"]) for name, entry in adapters.items()},
        tags=artifacts("tags"),
        scores=next(iter(scores), None),
        one_adapter_scores=next(iter(rivals), None),
        trained_with=trained_with(study.run["config"]),
    )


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
