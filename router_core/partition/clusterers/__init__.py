"""The table of clustering methods. To add one, write a file in this folder and a line in `CLUSTERERS`.

A clustering method sees the training points only:

    def my_method(points: np.ndarray, k: int, seed: int):  # [n, d]

It returns each point's cluster, from 0 to k - 1. Held-out points then go to the cluster with the nearest
mean. Or it returns a fitted model, whose `predict(points)` assigns all points.

A config selects it as `partition.method`. docs/python.md has an example, and says how to develop one.
"""

from router_core.extensions import Extension, find_extension

CLUSTERERS = {
    "kmeans": "router_core.partition.clusterers.kmeans:kmeans",
}


def find_clusterer(choice: str) -> Extension:
    return find_extension("clustering method", choice, CLUSTERERS)
