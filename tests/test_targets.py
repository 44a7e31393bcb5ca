import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from router_core import Sample
from router_core.pooling.config import DEFAULT_ENCODER, FunnelConfig
from router_core.pooling.projection import Projection
from router_core.pooling.targets import content_targets, labels_of, shared_parts

ROWS = 640
TOPICS, LANGUAGES = np.arange(ROWS) % 4, np.arange(ROWS) // 4 % 4
TRAIN, AXES, NAMES = np.arange(ROWS) < 560, np.eye(40), [str(language) for language in LANGUAGES]


def side(seed, topic=1.0, language=0.0, noise=0.2):
    jitter = np.random.default_rng(seed).normal(size=(ROWS, 40))
    return topic * AXES[TOPICS] + language * AXES[4 + LANGUAGES] + noise * jitter


def follows(vectors, labels):
    return adjusted_rand_score(KMeans(4, n_init=5, random_state=0).fit_predict(vectors), labels)


def test_targets_follow_topic_where_both_sides_follow_language():
    sides = [side(0, language=3), side(1, language=3)]
    assert follows(content_targets(sides, NAMES, TRAIN), TOPICS) > 0.95
    assert follows(content_targets(sides, [None] * ROWS, TRAIN), LANGUAGES) > 0.95


def test_an_answer_tells_what_its_question_does_not():
    sides = [side(0, topic=0), side(1)]
    assert follows(content_targets(sides, NAMES, TRAIN), TOPICS) > 0.9
    assert follows(content_targets(sides[:1], NAMES, TRAIN), TOPICS) < 0.1


def test_smoothing_brings_a_topics_targets_together():
    def cohesion(**settings):
        targets = content_targets([side(0), side(1)], NAMES, TRAIN, **settings)
        return np.linalg.norm(targets[TOPICS == 0].mean(axis=0))

    assert cohesion() > 0.98 > 0.85 > cohesion(neighbors=1)


def test_a_row_alone_in_its_language_keeps_its_topic():
    targets = content_targets([side(0), side(1)], ["xx", *NAMES[1:-1], "yy"], TRAIN)
    assert targets[0] @ targets[4] > 0.95 and targets[-1] @ targets[3] > 0.95


def test_held_out_rows_shape_nothing():
    def targets(shift):
        sides = [side(seed) + shift * ~TRAIN[:, None] for seed in (0, 1)]
        return content_targets(shared_parts(sides, NAMES, TRAIN), NAMES, TRAIN)

    np.testing.assert_allclose(targets(0)[TRAIN], targets(9)[TRAIN], atol=1e-4)
    assert not np.allclose(targets(0), targets(9), atol=0.1)


def test_shared_parts_drop_what_only_one_side_has():
    def worded(seed):
        random = np.random.default_rng(seed + 10)
        return side(seed) + random.normal(size=(4, 40))[random.integers(4, size=ROWS)]

    sides = [worded(0), worded(1)]
    assert follows(content_targets(shared_parts(sides, NAMES, TRAIN), NAMES, TRAIN), TOPICS) > 0.8
    assert follows(content_targets(sides, NAMES, TRAIN), TOPICS) < 0.3


@pytest.mark.parametrize("rows", [4, 33])
def test_a_few_rows_with_one_answer_still_give_targets(rows):
    sides, train = [side(0)[:rows], np.ones((rows, 40))], TRAIN[:rows]
    for given in (sides, shared_parts(sides, NAMES[:rows], train)):
        targets = content_targets(given, NAMES[:rows], train)
        assert len(targets) == rows and np.isfinite(targets).all()


def test_neighbours_are_searched_among_a_bounded_number_of_rows(monkeypatch):
    searched, fit = [], NearestNeighbors.fit
    monkeypatch.setattr(NearestNeighbors, "fit", lambda self, x: searched.append(len(x)) or fit(self, x))
    assert follows(content_targets([side(0), side(1)], NAMES, TRAIN, neighbor_rows=200), TOPICS) > 0.95
    assert max(searched) == 200


def test_the_encoders_projection_is_scikit_learns_ridge_regression():
    vectors, targets = torch.tensor(side(0), dtype=torch.float32), torch.tensor(side(1)[:, :5])
    expected = Ridge(alpha=1).fit(normalize(vectors), targets).predict(normalize(vectors))
    np.testing.assert_allclose(Projection.fit(vectors, targets)(vectors), expected, atol=1e-4)


def test_with_the_default_encoder_a_topic_of_one_language_stays_a_topic():
    """Topic 0 is all of one language and nothing else. The others are spread over three languages."""
    languages = ["ko" if topic == 0 else str(row // 4 % 3) for row, topic in enumerate(TOPICS)]
    rows = [Sample("q", "a", language=name, split="train") for name in languages]

    def found(config):
        labels = labels_of(rows, config.removes_language(DEFAULT_ENCODER))
        return follows(content_targets([side(0), side(1)], *labels), TOPICS)

    assert found(FunnelConfig()) > 0.95 > 0.8 > found(FunnelConfig(remove_language=True))
    assert FunnelConfig().removes_language("google-bert/bert-base-multilingual-cased")
    assert FunnelConfig(recipe="encoder_free").removes_language(DEFAULT_ENCODER)
