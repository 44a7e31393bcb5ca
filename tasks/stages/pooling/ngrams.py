"""Fit the n-gram model, and blend it into the Funnel's vectors."""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file
from torch import Tensor

from router_core.bundle.manifest import NGRAMS
from router_core.pooling.ngrams import MAX_ROWS, Ngrams
from storage.tables import read_vectors
from storage.workspace import Workspace
from tasks.stages.pooling.targets import Targets


def blend_ngrams(
    questions: list[dict[str, Any]], vectors: Tensor, targets: Targets, workspace: Workspace, out: Path
) -> tuple[Ngrams, Tensor]:
    """`vectors` has a row for each of `questions`. Returns the model, also saved in `out`, and the blend."""
    rows = targets.samples.load(workspace)
    texts, units = {row.sample_id: row.user_turn for row in rows}, {row.sample_id: row.unit for row in rows}
    found = {row["sample_id"]: row.get("text", texts[row["sample_id"]]) for row in questions}
    train, held_out = (targets.samples.ids(workspace, split)[:MAX_ROWS] for split in ("train", "validation"))
    wanted = partial(read_vectors, targets.artifact(workspace))
    model = Ngrams.fit([texts[name] for name in train], [units[name] for name in train], wanted(train))
    if held_out:
        places = {name: place for place, name in enumerate(found)}
        pooled = vectors[[places[name] for name in held_out]]
        model = model.weighed_on(pooled, [found[name] for name in held_out], wanted(held_out))
    save_file(vars(model), out / NGRAMS)
    return model, model(vectors, [*found.values()])
