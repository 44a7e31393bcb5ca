"""The vectors that a distilled Funnel learns to predict: what each pair is about, in any language."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils.extmath import randomized_svd

from router_core.backbone.tokens import SampleStates
from router_core.data.sample import Sample

DIMENSIONS, NEIGHBORS = 32, 50
_SHARED = 16
_ROWS_PER_NEIGHBOR = 32  # on small data a neighbourhood must stay smaller than a topic
_PRIOR_ROWS = 5  # shrinks a language's mean as if it had this many more rows of average content


def content_targets(
    sides: Sequence[np.ndarray],
    languages: Sequence[str | None],
    train: np.ndarray,
    neighbors: int = NEIGHBORS,
    neighbor_rows: int | None = None,
) -> np.ndarray:
    """`sides` has the questions' vectors and the answers'. Only the rows marked in `train` are fitted on.

    Neighbours are searched among the first `neighbor_rows` of those, so the rows must be in random order.
    """
    pairs = normalize(sum(_without_language(side, languages, train) for side in sides))

    # Two rounds of averaging over neighbours keep what a pair shares with its topic. They remove the detail
    # that the Funnel could only memorise. They also pull in small isolated groups, such as questions from
    # one template, which UMAP would place so far away that K-means spends a cluster on them.
    anchors = np.flatnonzero(train)[:neighbor_rows]
    count = max(1, min(neighbors, len(anchors) // _ROWS_PER_NEIGHBOR))
    graph = NearestNeighbors(n_neighbors=count, metric="cosine").fit(pairs[anchors]).kneighbors_graph(pairs)
    smooth = (graph @ (graph[anchors] @ pairs[anchors])).astype(np.float32)
    smooth = normalize(smooth - smooth[train].mean(axis=0))
    return normalize(smooth @ randomized_svd(smooth[train], DIMENSIONS, random_state=0)[2].T)


def labels_of(rows: Sequence[Sample], remove_language: bool = True) -> tuple[list[str | None], np.ndarray]:
    """All that the targets use apart from the text: each row's language, and whether it is a training row."""
    languages = [row.language if remove_language else None for row in rows]
    return languages, np.array([row.split == "train" for row in rows])


def mean_states(pairs: Iterable[SampleStates], sample_ids: Sequence[str]) -> list[np.ndarray]:
    """The mean hidden state of each question, and of each answer, in the order of `sample_ids`."""
    means = {
        pair.sample_id: torch.stack(
            [text.states.float().mean(dim=0) for text in (pair.question, pair.answer)]
        )
        for pair in pairs
    }
    return list(torch.stack([means[sample_id] for sample_id in sample_ids], dim=1).numpy())


def shared_parts(
    sides: Sequence[np.ndarray], languages: Sequence[str | None], train: np.ndarray
) -> list[np.ndarray]:
    """What the mean states of question and answer have in common: their canonical correlations.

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
    """Subtract each language's mean. A rare language, often a wrong detection, keeps most of its mean."""
    vectors, labels = normalize(vectors), np.array(languages, dtype=str)
    vectors -= vectors[train].mean(axis=0)
    for language in np.unique(labels):
        rows = labels == language
        vectors[rows] -= vectors[rows & train].sum(axis=0) / ((rows & train).sum() + _PRIOR_ROWS)
    return normalize(vectors)
