"""K-means (section 2 of the paper, step III)."""

import numpy as np
from sklearn.cluster import KMeans

# Where each topic has tight subtopics, ten starts often miss the best clusters. Small data can afford more.
_FEWEST_STARTS, _MOST_STARTS, _POINTS_IN_ALL_STARTS = 10, 100, 300_000


def kmeans(points: np.ndarray, k: int, seed: int) -> KMeans:
    starts = min(max(_POINTS_IN_ALL_STARTS // len(points), _FEWEST_STARTS), _MOST_STARTS)
    return KMeans(n_clusters=k, n_init=starts, random_state=seed).fit(points)
