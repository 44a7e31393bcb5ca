"""Cluster the training points with any method from the table, and assign the held-out points."""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from router_core.errors import InputError
from router_core.extensions import Extension
from router_core.partition.clusterers import find_clusterer

_KMEANS = find_clusterer("kmeans")


def cluster_points(
    points: np.ndarray, train: np.ndarray, k: int, seed: int, method: Extension = _KMEANS
) -> tuple[np.ndarray, np.ndarray]:
    """The centroids [k, d] and each row's cluster. Only the rows marked in `train` shape the clusters."""
    fitted = points[train]
    if (distinct := len(np.unique(fitted, axis=0))) < k:
        raise InputError(f"partition.k is {k}, but the training split has only {distinct} distinct vectors.")
    with method.reporting_errors():
        result = method.load()(fitted.copy(), k, seed)
        predicts = hasattr(result, "predict")
        labels = np.asarray(result.predict(points) if predicts else result)
    known = np.ones_like(train) if predicts else train
    _check_labels(labels, train[known], k, method.name)

    clusters = np.zeros(len(points), dtype=int)
    clusters[known] = labels
    centroids = getattr(result, "cluster_centers_", None)
    if centroids is None:
        centroids = np.stack([fitted[clusters[train] == cluster].mean(axis=0) for cluster in range(k)])
    if not known.all():
        clusters[~known] = pairwise_distances_argmin(points[~known], centroids)
    return centroids, clusters


def _check_labels(labels: np.ndarray, train: np.ndarray, k: int, name: str) -> None:
    """Every cluster gets an expert, so each needs training rows, and no row may be left out as noise."""
    if labels.shape != train.shape:
        raise InputError(
            f"The clustering method {name} must return one label for each of {len(train)} points, or a "
            f"model with `predict`. It gave a result of shape {list(labels.shape)}."
        )
    for found in (labels, labels[train]):
        if (used := set(found.tolist())) != set(range(k)):
            raise InputError(
                f"The clustering method {name} must use exactly the labels 0 to {k - 1} on the training "
                f"points, because partition.k is {k}. It gave {sorted(used, key=str)[:20]}."
            )
