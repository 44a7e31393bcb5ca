"""L2 normalisation and UMAP (section 2, step II)."""

import logging
import sys
from collections.abc import Callable

import numpy as np
import torch
from sklearn.preprocessing import normalize

from router_core.partition.config import ReducerConfig
from router_core.progress import bar_options

logger = logging.getLogger(__name__)

MIN_TRAIN_ROWS = 4  # UMAP needs two more rows than it has dimensions


def reduce_vectors(vectors: np.ndarray, train: np.ndarray, config: ReducerConfig, seed: int) -> np.ndarray:
    """Project all rows into the space that is clustered. It is fitted only on the rows marked in `train`."""
    fitted, transform = fit_reduction(vectors[train], config, seed)
    points = np.empty((len(vectors), fitted.shape[1]), dtype=np.float32)
    points[train] = fitted
    if not train.all():
        points[~train] = transform(vectors[~train])
    return points


def fit_reduction(
    vectors: np.ndarray, config: ReducerConfig, seed: int
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return the projected training vectors, and a function that projects other vectors the same way."""
    if config.reducer == "none":
        return normalize(vectors), normalize

    if "umap" not in sys.modules:
        logger.info("Loading UMAP. The first time after an install it compiles for a minute or two.")
    threads = torch.get_num_threads()
    from umap import UMAP

    rows = len(vectors)
    dimensions, neighbors = min(config.dimensions, rows - 2), min(config.neighbors, rows - 1)
    if dimensions < config.dimensions:
        logger.info(
            "UMAP: %d dimensions lowered to %d for %d training rows", config.dimensions, dimensions, rows
        )
    if neighbors < config.neighbors:
        logger.info(
            "UMAP: %d neighbours lowered to %d for %d training rows", config.neighbors, neighbors, rows
        )

    umap = UMAP(
        n_components=dimensions,
        n_neighbors=neighbors,
        metric="cosine",
        random_state=seed,
        n_jobs=1,  # UMAP runs on one thread anyway when it is seeded
        compatibility_layout=True,  # the algorithm that the paper used, whatever later releases default to
        tqdm_kwds=bar_options("UMAP", "epoch"),
    )
    points = umap.fit_transform(normalize(vectors))
    torch.set_num_threads(threads)  # numba shares torch's OpenMP runtime, and sets it to use every core
    return points, lambda others: umap.transform(normalize(others))
