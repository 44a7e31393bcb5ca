"""What each pair is about, whatever its language: the vectors that a distilled Funnel learns to predict."""

from collections.abc import Sequence

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.extmath import randomized_svd

DIMENSIONS, NEIGHBORS = 32, 50
_SHARED = 16
_ROWS_A_NEIGHBOR = 32  # on small data a neighbourhood must stay smaller than a topic
_DOUBT = 5  # rows' worth of belief that a language is like all the others


def content_targets(
    sides: Sequence[np.ndarray],
    languages: Sequence[str | None],
    train: np.ndarray,
    neighbors: int = NEIGHBORS,
) -> np.ndarray:
    """From the questions' and the answers' vectors. Only the rows marked in `train` shape the space."""
    pairs = normalize(sum(_without_language(side, languages, train) for side in sides))

    # Two rounds of averaging over neighbours keep what a pair shares with its topic, and lose what only it
    # has, which the Funnel could learn only by heart. They also tie in small islands, such as questions from
    # one template, which UMAP would set so far off that K-means spends a cluster on them.
    count = max(1, min(neighbors, train.sum() // _ROWS_A_NEIGHBOR))
    graph = NearestNeighbors(n_neighbors=count, metric="cosine").fit(pairs[train]).kneighbors_graph(pairs)
    smooth = (graph @ (graph[train] @ pairs[train])).astype(np.float32)
    smooth = normalize(smooth - smooth[train].mean(axis=0))
    return normalize(smooth @ randomized_svd(smooth[train], DIMENSIONS, random_state=0)[2].T)


def shared_parts(
    sides: Sequence[np.ndarray], languages: Sequence[str | None], train: np.ndarray
) -> list[np.ndarray]:
    """Of a backbone's mean states, what question and answer have in common: their canonical correlations.

    Unlike an encoder's vectors, mean states are mostly wording and length.
    """
    whitened = []
    for side in sides:
        side = _without_language(StandardScaler().fit(side[train]).transform(side), languages, train)
        variances, directions = np.linalg.eigh(np.cov(side[train].T))
        whitened.append(side @ directions / np.sqrt(variances + variances.mean() + 1e-12))
    questions, answers = whitened
    left, strengths, right = randomized_svd(questions[train].T @ answers[train], _SHARED, random_state=0)
    return [questions @ left * strengths**2, answers @ right.T * strengths**2]


def _without_language(vectors: np.ndarray, languages: Sequence[str | None], train: np.ndarray) -> np.ndarray:
    """A language with few rows, often a detector's slip, keeps most of its mean, which is their content."""
    vectors, labels = normalize(vectors), np.array(languages, dtype=str)
    vectors -= vectors[train].mean(axis=0)
    for language in np.unique(labels):
        rows = labels == language
        vectors[rows] -= vectors[rows & train].sum(axis=0) / ((rows & train).sum() + _DOUBT)
    return normalize(vectors)
