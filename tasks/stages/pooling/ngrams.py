"""Fit the n-gram model, and blend it into the Funnel's vectors."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from torch import Tensor

from router_core.bundle.manifest import NGRAMS
from router_core.pooling.ngrams import MAX_ROWS, Ngrams
from storage.tables import read_vectors
from storage.workspace import Workspace
from tasks.stages.pooling.targets import Targets


def blend_ngrams(
    sample_ids: list[str], vectors: Tensor, targets: Targets, workspace: Workspace, out: Path
) -> tuple[Ngrams, Tensor]:
    """`vectors` has a row for each of `sample_ids`. Returns the model, also saved in `out`, and the blend."""
    rows = targets.samples.load(workspace)
    texts, units = {row.sample_id: row.user_turn for row in rows}, {row.sample_id: row.unit for row in rows}
    train, held_out = (targets.samples.ids(workspace, split)[:MAX_ROWS] for split in ("train", "validation"))

    def examples(ids: list[str]) -> tuple[list[str], np.ndarray]:
        return [texts[name] for name in ids], read_vectors(targets.artifact(workspace), ids)

    questions, wanted = examples(train)
    model = Ngrams.fit(questions, [units[name] for name in train], wanted)
    if held_out:
        places = {name: place for place, name in enumerate(sample_ids)}
        model = model.weighed_on(vectors[[places[name] for name in held_out]], *examples(held_out))
    save_file(vars(model), out / NGRAMS)
    return model, model(vectors, [texts[name] for name in sample_ids])
