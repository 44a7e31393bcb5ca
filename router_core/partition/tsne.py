"""Project the clustered space to two dimensions, for plotting."""

import numpy as np
from sklearn.manifold import TSNE


def tsne_2d(points: np.ndarray, seed: int) -> np.ndarray:
    """Two coordinates per row. t-SNE keeps neighbours together, but its distances are not meaningful."""
    if not np.ptp(points, axis=0).any():
        return np.zeros((len(points), 2))
    return TSNE(perplexity=min(30, len(points) // 3), max_iter=400, random_state=seed).fit_transform(points)
