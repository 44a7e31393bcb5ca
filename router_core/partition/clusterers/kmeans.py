"""K-means (section 2 of the paper, step III)."""

import numpy as np
from sklearn.cluster import KMeans


def kmeans(points: np.ndarray, k: int, seed: int) -> KMeans:
    return KMeans(n_clusters=k, n_init=10, random_state=seed).fit(points)
