"""Routing to adapters that exist already, from their scores [questions, adapters] on the training split."""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import normalize

from router_core.errors import InputError


def gains(scores: np.ndarray) -> np.ndarray:
    """Each adapter's lead over the worst on that question. A question with a failed verdict gives none."""
    return np.nan_to_num(scores - scores.min(axis=1, keepdims=True))


def telling(scores: np.ndarray) -> np.ndarray:
    """The questions that tell adapters apart. The others would only crowd them out of a neighbourhood."""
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
    """The paper's rule, with an adapter's centroid at the mean of the questions on which it leads."""
    rows = telling(scores)
    leads = scores[rows] == scores[rows].max(axis=1, keepdims=True)
    leaders = np.flatnonzero(leads.any(axis=0))
    centroids = [normalize(train[rows])[leads[:, adapter]].mean(axis=0) for adapter in leaders]
    return leaders[pairwise_distances_argmin(normalize(vectors), np.stack(centroids))]
