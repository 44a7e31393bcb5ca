"""Route to existing adapters, based on their scores [questions, adapters] on the training split."""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import normalize

from router_core.errors import InputError


def gains(scores: np.ndarray) -> np.ndarray:
    """Each adapter's score minus the worst score on that question. All 0 if a verdict on it failed."""
    return np.nan_to_num(scores - scores.min(axis=1, keepdims=True))


def informative_rows(scores: np.ndarray) -> np.ndarray:
    """The rows where the adapters' scores differ. Other rows would only displace them as neighbours."""
    rows = np.flatnonzero(gains(scores).any(axis=1))
    if len(rows) < 2:
        raise InputError(
            f"The adapters score differently on {len(rows)} of {len(scores)} training questions, so there is "
            "nothing to route by. Check that the data suits them, or add data."
        )
    return rows


def best_single(scores: np.ndarray) -> int:
    return int(gains(scores).sum(axis=0).argmax())


def nearest_centroid(train: np.ndarray, scores: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The paper's routing rule. An adapter's centroid is the mean of the questions where it scores best."""
    rows = informative_rows(scores)
    leads = scores[rows] == scores[rows].max(axis=1, keepdims=True)
    leaders = np.flatnonzero(leads.any(axis=0))
    centroids = [normalize(train[rows])[leads[:, adapter]].mean(axis=0) for adapter in leaders]
    return leaders[pairwise_distances_argmin(normalize(vectors), np.stack(centroids))]
