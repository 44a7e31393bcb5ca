"""The external baseline: a sentence encoder beside the backbone."""

from collections.abc import Sequence

import numpy as np

from router_core.backbone.batching import in_batches
from router_core.backbone.resolve import choose_device, hub_revision
from router_core.pooling.config import EncoderConfig
from router_core.progress import progress


def encode(texts: Sequence[str], config: EncoderConfig) -> np.ndarray:
    """One vector a text, pooled as the model's own configuration says."""
    from sentence_transformers import SentenceTransformer  # takes seconds, and most runs never need it

    model = SentenceTransformer(
        config.model,
        revision=hub_revision(config),
        device=str(choose_device(config.device)),
        model_kwargs={"dtype": config.dtype},
    )
    parts = []
    with progress("encoder", len(texts), "text") as bar:
        for chunk in in_batches(texts, 16 * config.batch_size):  # each call sorts its texts by length
            parts.append(model.encode(chunk, batch_size=config.batch_size, show_progress_bar=False))
            bar.update(len(chunk))
    return np.concatenate(parts).astype(np.float32)
