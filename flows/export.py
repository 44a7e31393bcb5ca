"""One cell of a finished study as a bundle. It needs the workspace and the model, but no data file."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flows.config import StudyConfig
from router_core.bundle.naming import cluster_title
from router_core.bundle.packing import ExpertFolder
from router_core.errors import InputError, suggest
from storage.artifacts import Artifact
from storage.runs import RunRecord
from storage.tables import read_samples, read_table
from storage.workspace import Workspace
from tasks.stages.bundle import RouterParts

logger = logging.getLogger(__name__)

_AXES = ("representation", "layer", "k", "regime")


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
    """Export from a run's latest execution. Whatever has only one value there need not be named."""
    space = Workspace.open(workspace)
    config, entries = _latest(space, run)
    adapters = _cell(config.name, entries, (representation, layer, k, regime))

    def artifact(stage: str, **columns: Any) -> Artifact:
        entry = next(e for e in entries if e["stage"] == stage and columns.items() <= e.items())
        found = Artifact(space, stage, entry["key"])
        if not found.is_intact():
            raise InputError(f"{found.name} is missing or damaged. Run {config.name!r} again to restore it.")
        return found

    partition_id = adapters[0]["partition_id"]
    cell = next(e for e in entries if e["stage"] == "head" and e["partition_id"] == partition_id)
    head = artifact("head", key=cell["key"])
    # The cell's Funnel is the first of its layer; those of a sweep's seeds follow.
    funnel = artifact("funnel", layer=cell["layer"]) if cell["representation"] == "funnel" else None
    router = RouterParts(config.backbone, config.encoder, cell["representation"], cell["layer"], head, funnel)

    clusters = [f"c{cluster}" for cluster in range(cell["k"])]
    assignments = read_table(artifact("partition", partition_id=partition_id), "assignments")
    expert_of = {row["sample_id"]: clusters[row["cluster"]] for row in assignments}
    train = [sample for sample in read_samples(artifact("samples")) if sample.split == "train"]
    tagged = read_table(artifact("tags"), "tags") if any(e["stage"] == "tags" for e in entries) else []
    tags = {row["sample_id"]: row["topic"] for row in tagged}
    with ExitStack() as stack:
        experts = []
        for entry in adapters:
            own = [sample for sample in train if expert_of[sample.sample_id] == entry["expert"]]
            folder = stack.enter_context(artifact("adapter", key=entry["key"]).on_disk())
            title = cluster_title(own, tags) if own else "general"
            experts.append(ExpertFolder(entry["expert"], title, folder, [s.question for s in own[:examples]]))
        manifest = router.write(Path(out), experts, clusters, config.routing.fallback)
    names = ", ".join(expert.name for expert in manifest.experts)
    logger.info("Wrote the bundle %s with the experts %s.", os.fspath(out), names)


def _latest(workspace: Workspace, name: str | None) -> tuple[StudyConfig, list[dict[str, Any]]]:
    latest = {
        found.run["run"]: found for found in RunRecord.latest(workspace) if found.run["flow"] == "study"
    }
    if not latest:
        raise InputError("The workspace holds no study.")
    if name is None and len(latest) > 1:
        raise InputError(f"The workspace holds several runs. Name one with --run: {', '.join(latest)}.")
    if name is not None and name not in latest:
        raise InputError(f"The workspace has no run {name!r}. {suggest(name, latest)}")
    found = latest[name or next(iter(latest))]
    return StudyConfig.parse(found.run["config"]), found.artifacts


def _cell(run: str, entries: list[dict[str, Any]], wanted: tuple[Any, ...]) -> list[dict[str, Any]]:
    """The adapters of the one routed system that matches."""
    cells: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for entry in entries:
        if entry["stage"] == "adapter" and entry["system"] == "routed":
            cells.setdefault(tuple(entry[axis] for axis in _AXES), []).append(entry)
    if not cells:
        raise InputError(f"The latest execution of {run!r} has no routed experts. Run it to its end first.")
    matching = [
        cell for cell in cells if all(w in (None, value) for w, value in zip(wanted, cell, strict=True))
    ]
    if len(matching) != 1:
        flags = (
            " ".join(
                f"--{axis} {value}" for axis, value in zip(_AXES, cell, strict=True) if value is not None
            )
            for cell in matching or cells
        )
        raise InputError("\n  ".join([f"{len(matching)} cells of {run!r} match. Choose one:", *flags]))
    return cells[matching[0]]
