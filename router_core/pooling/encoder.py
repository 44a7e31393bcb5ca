"""A sentence encoder: the distilled Funnel's teacher, and the external baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors import SafetensorError

from router_core.backbone.batching import in_batches
from router_core.backbone.resolve import choose_device, hub_revision
from router_core.errors import InputError
from router_core.pooling.config import EncoderConfig
from router_core.progress import progress


def load_encoder(config: EncoderConfig) -> Any:
    from sentence_transformers import SentenceTransformer  # slow to import, and serving rarely needs it

    device, options = str(choose_device(config.device)), {"dtype": config.dtype, "use_kernels": False}
    try:
        return SentenceTransformer(
            config.model, revision=hub_revision(config), device=device, model_kwargs=options
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load the encoder {config.model!r}: {str(error).splitlines()[0]}") from None


def encode(model: Any, texts: Sequence[str], batch_size: int) -> np.ndarray:
    """One vector per text, pooled as the model's own configuration specifies."""
    parts, distinct = [], {text: row for row, text in enumerate(sorted(dict.fromkeys(texts), key=len))}
    with progress("encoder", len(distinct), "text") as bar:
        for chunk in in_batches(distinct, 4 * batch_size):
            parts.append(model.encode(chunk, batch_size=batch_size, show_progress_bar=False))
            bar.update(len(chunk))
    return np.concatenate(parts).astype(np.float32)[[distinct[text] for text in texts]]
