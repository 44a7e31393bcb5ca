import logging
import subprocess
import sys

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from router_core import InputError
from router_core.partition.clusters import cluster_points
from router_core.partition.config import ReducerConfig
from router_core.partition.reduce import reduce_vectors


def with_umap(test):
    """UMAP compiles for over a minute after an install, so the quick tests go without it."""
    return pytest.mark.operations(pytest.mark.xdist_group("prefect")(test))


def blobs(rows):
    """Three directions, at lengths that would mislead K-means without the L2 step."""
    random, labels = np.random.default_rng(0), np.arange(rows) % 3
    vectors = (np.eye(16)[labels] + random.normal(0, 0.05, (rows, 16))) * random.uniform(0.1, 100, (rows, 1))
    return vectors.astype(np.float32), labels, np.arange(rows) < 0.8 * rows


@with_umap
@pytest.mark.parametrize("reducer", ["umap", "none"])
def test_200_rows_at_the_papers_dimensions_cluster_by_direction(reducer, caplog):
    vectors, labels, train = blobs(200)
    with caplog.at_level(logging.INFO, "router_core"):
        points = reduce_vectors(vectors, train, ReducerConfig(reducer=reducer), seed=0)
    assert ("256 dimensions lowered to 158" in caplog.text) == (reducer == "umap")
    assert adjusted_rand_score(labels, cluster_points(points, train, 3, seed=0)[1]) == 1
    assert adjusted_rand_score(labels, cluster_points(vectors, train, 3, seed=0)[1]) < 0.9


@with_umap
def test_held_out_rows_shape_nothing_and_go_to_the_nearest_centroid():
    vectors, _, train = blobs(60)
    other = np.where(train[:, None], vectors, -vectors)
    points, other_points = (
        reduce_vectors(v, train, ReducerConfig(dimensions=4), 0) for v in (vectors, other)
    )
    centroids, clusters = cluster_points(points, train, 3, seed=0)
    np.testing.assert_array_equal(points[train], other_points[train])
    np.testing.assert_array_equal(centroids, cluster_points(other_points, train, 3, seed=0)[0])
    np.testing.assert_array_equal(
        clusters, np.linalg.norm(points[:, None] - centroids, axis=2).argmin(axis=1)
    )


@with_umap
def test_the_smallest_allowed_training_split_reduces():
    vectors, _, train = blobs(5)
    points = reduce_vectors(vectors, train, ReducerConfig(), seed=0)
    assert points.shape == (5, 2) and np.isfinite(points).all()


def test_topics_with_tight_subtopics_are_found_with_every_seed():
    subtopics, noise = np.arange(240) % 12, np.random.default_rng(0).normal(0, 0.02, (240, 16))
    topics, train = subtopics // 3, np.ones(240, bool)
    points = np.hstack([np.eye(12)[subtopics], 0.21 * np.eye(4)[topics]]) + noise

    def seeds_that_find_them(cluster):
        return sum(adjusted_rand_score(topics, cluster(seed)) == 1 for seed in range(8))

    assert seeds_that_find_them(lambda seed: cluster_points(points, train, 4, seed)[1]) == 8
    assert seeds_that_find_them(lambda seed: KMeans(4, n_init=10, random_state=seed).fit_predict(points)) < 8


def test_too_few_distinct_vectors_leave_no_empty_cluster():
    with pytest.raises(InputError, match="only 2 distinct"):
        cluster_points(np.eye(2)[[0, 1, 0, 1]], np.ones(4, bool), 3, seed=0)


@with_umap
def test_umap_leaves_torchs_thread_count_alone():
    code = (
        "import numpy, torch; from router_core.partition.reduce import *; threads = torch.get_num_threads(); "
        "fit_reduction(numpy.random.rand(30, 4), ReducerConfig(dimensions=2), 0); "
        "print(threads, torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "1"]
