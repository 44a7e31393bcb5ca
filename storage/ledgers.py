"""A bundle's ledger, from the run that trains it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from router_core.bundle.folder import Bundle
from router_core.bundle.ledger import Ledger, TrainedWith
from router_core.bundle.manifest import HEAD
from router_core.data.known_rows import row_hash
from router_core.data.sample import StudySample
from router_core.evaluation.scorers import SCORERS
from router_core.evaluation.selection import SINGLE_ADAPTER
from storage.artifacts import Artifact
from storage.runs import all_runs
from storage.tables import read_samples, read_table
from storage.workspace import Workspace


def trained_with(config: Mapping[str, Any]) -> TrainedWith:
    """From a run's recorded config, which any release may have written."""
    scorer = None if config.get("scorer") == "by_format" else config.get("scorer")
    first_release = "chat_format" not in config["backbone"]
    judged = config["judge"].get("url") or config["judge"].get("launch")
    return TrainedWith(
        seed=config["seed"],
        split_rule=config.get("split_rule", "questions" if first_release else "conversations"),
        max_cut_rows=config["backbone"].get("max_cut_rows", 1),
        scorer=scorer if scorer in SCORERS else None,
        own_scoring=bool(judged) or scorer not in (None, *SCORERS),
        batch_size=config["experts"]["batch_size"],
        learning_rate=config["experts"]["learning_rate"],
        # Only the releases with a decaying trunk recorded `other_rows`.
        is_steady=config["experts"].get("recipe") == "shared" and "other_rows" not in config["experts"],
    )


def first_ledger(recipe: TrainedWith, rows: Sequence[StudySample], expert_of: Mapping[str, str]) -> Ledger:
    """For a new bundle. `expert_of` has the id of each training row's expert, by sample id."""
    learned = defaultdict(set)
    for row in rows:
        if row.split == "train":
            learned[expert_of[row.sample_id]].add(row_hash(row))
    return Ledger(recipe=recipe).with_rows(rows, learned)


def find_ledger(bundle: Bundle, workspace: Workspace) -> Ledger | None:
    """An earlier release wrote none into the bundle. Its run may be in the workspace, with the same head."""
    if ledger := Ledger.read(bundle):
        return ledger
    for found in reversed(all_runs(workspace)):
        finished = [(e, Artifact(workspace, e["stage"], e["key"])) for e in found.artifacts]
        of = {(e["stage"], e.get("partition_id")): artifact for e, artifact in finished}
        for (stage, partition_id), head in of.items():
            if stage != "head" or not head.is_intact():
                continue
            samples, partition = of.get(("samples", None)), of.get(("partition", partition_id))
            if head.manifest()["files"][HEAD] != bundle.manifest.files[HEAD] or not (
                samples and samples.is_intact()
            ):
                continue
            rows, recipe = read_samples(samples), trained_with(found.run["config"])
            if bundle.manifest.routing.clusters == [SINGLE_ADAPTER]:
                return first_ledger(recipe, rows, {r.sample_id: SINGLE_ADAPTER for r in rows})
            if partition and partition.is_intact():
                assigned = read_table(partition, "assignments")
                expert_of = {row["sample_id"]: f"c{row['cluster']}" for row in assigned}
                return first_ledger(recipe, rows, expert_of)
    return None


def with_stored_answers(ledger: Ledger, workspace: Workspace) -> Ledger:
    """Look in the samples of earlier runs for the answers that the ledger's experts have learned."""
    keys = (
        e["key"]
        for found in reversed(all_runs(workspace))
        for e in found.artifacts
        if e["stage"] == "samples"
    )
    for key in dict.fromkeys(keys):
        if not ledger.without_answers:
            break
        if (samples := Artifact(workspace, "samples", key)).is_intact():
            ledger = ledger.with_answers(read_samples(samples))
    return ledger
