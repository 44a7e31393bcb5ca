"""Choose a layer and K on the validation split, without using topic labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import silhouette_score
from sklearn.neighbors import NearestNeighbors

MIN_VALIDATION_ROWS = 20
_NEIGHBORS = 15


@dataclass(frozen=True)
class Candidate:
    value: int | str
    score: float | None
    chosen: bool
    reason: str


def choose_layer(agreements: Mapping[int, np.ndarray]) -> list[Candidate]:
    """Choose the lowest layer that is not clearly worse than the best, to leave the experts more blocks."""
    best = max(agreements, key=lambda layer: agreements[layer].mean())

    def is_close(layer: int) -> bool:
        gaps = agreements[best] - agreements[layer]
        return gaps.mean() <= gaps.std() / len(gaps) ** 0.5

    chosen = min(filter(is_close, agreements))

    def reason(layer: int) -> str:
        if layer == chosen:
            return (
                "its neighbours agree best in content"
                if layer == best
                else f"the lowest layer within one standard error of layer {best}"
            )
        return f"no clear gain over layer {chosen}" if is_close(layer) else f"worse than layer {best}"

    return [Candidate(n, float(found.mean()), n == chosen, reason(n)) for n, found in agreements.items()]


def neighbor_agreement(
    train: np.ndarray, train_targets: np.ndarray, held_out: np.ndarray, held_out_targets: np.ndarray
) -> np.ndarray:
    """For each held-out vector, the mean cosine between its target and its training neighbours' targets."""
    search = NearestNeighbors(n_neighbors=min(_NEIGHBORS, len(train)), metric="cosine").fit(train)
    nearest = search.kneighbors(held_out, return_distance=False)
    return (train_targets[nearest].mean(axis=1) * held_out_targets).sum(axis=1)


def separation(vectors: np.ndarray, clusters: np.ndarray) -> float | None:
    """The silhouette score before UMAP, because UMAP makes even an arbitrary split look well separated."""
    if not 1 < len(set(clusters)) < len(clusters):
        return None
    return float(silhouette_score(vectors, clusters, metric="cosine"))


def choose_k(
    ks: Sequence[int], scores: Sequence[float | None], smallest: Sequence[int], min_rows: int
) -> list[Candidate]:
    """Choose the K with the best silhouette among those whose smallest cluster has at least `min_rows`.

    If no K qualifies, the first one is chosen.
    """
    eligible = {
        k: score
        for k, score, rows in zip(ks, scores, smallest, strict=True)
        if score is not None and rows >= min_rows
    }
    chosen = max(eligible, key=eligible.__getitem__, default=ks[0])

    def reason(k: int, rows: int) -> str:
        if k == chosen and not eligible:
            return f"no larger K gives every cluster {min_rows} training rows and a silhouette"
        if k == chosen:
            return f"the best silhouette, and its smallest cluster has {rows} training rows"
        if rows < min_rows:
            return f"a cluster has only {rows} training rows"
        return "a lower silhouette" if k in eligible else "no silhouette"

    return [
        Candidate(k, score, k == chosen, reason(k, rows))
        for k, score, rows in zip(ks, scores, smallest, strict=True)
    ]
