"""L2 normalisation and UMAP (section 2, step II)."""

import logging

import numpy as np
from sklearn.preprocessing import normalize

from router_core.partition.config import ReducerConfig

logger = logging.getLogger(__name__)

MIN_TRAIN_ROWS = 4  # UMAP needs two more rows than it has dimensions


def reduce_vectors(vectors: np.ndarray, train: np.ndarray, config: ReducerConfig, seed: int) -> np.ndarray:
    """All rows in the space that is clustered. Only the rows marked in `train` shape that space."""
    unit = normalize(vectors)
    if config.reducer == "none":
        return unit

    from umap import UMAP  # compiles for many seconds, so only a run that fits one pays for it

    rows = int(train.sum())
    dimensions, neighbors = min(config.dimensions, rows - 2), min(config.neighbors, rows - 1)
    if dimensions < config.dimensions:
        logger.info(
            "UMAP: %d dimensions lowered to %d for %d training rows", config.dimensions, dimensions, rows
        )
    if neighbors < config.neighbors:
        logger.info(
            "UMAP: %d neighbours lowered to %d for %d training rows", config.neighbors, neighbors, rows
        )

    umap = UMAP(n_components=dimensions, n_neighbors=neighbors, metric="cosine", random_state=seed, n_jobs=1)
    points = np.empty((len(unit), dimensions), dtype=np.float32)
    points[train] = umap.fit_transform(unit[train])
    if not train.all():
        points[~train] = umap.transform(unit[~train])
    return points
