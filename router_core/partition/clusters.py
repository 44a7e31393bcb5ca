"""K-means (section 2, step III)."""

import numpy as np
from sklearn.cluster import KMeans

from router_core.errors import InputError


def cluster_points(points: np.ndarray, train: np.ndarray, k: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Centroids [k, d] fitted on the rows marked in `train`, and each row's nearest centroid."""
    distinct = len(np.unique(points[train], axis=0))
    if distinct < k:
        raise InputError(f"partition.k is {k}, but the training split has only {distinct} distinct vectors.")
    kmeans = KMeans(n_clusters=k, n_init=10, random_state=seed).fit(points[train])
    return kmeans.cluster_centers_, kmeans.predict(points)
