"""The n-gram model that is blended into the Funnel's vectors."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from studies import shared_config, values
from tiny import DEMO_ROWS

from flows.config import StudyConfig, TrainConfig
from router_core import InputError, Router
from router_core.bundle.folder import Bundle
from router_core.pooling.ngrams import Ngrams, stored_bytes

TOPICS = sorted({row["topic"] for row in DEMO_ROWS})
TRAIN, HELD_OUT = ([row for n, row in enumerate(DEMO_ROWS) if (n // 5 % 4 > 0) == train] for train in (1, 0))


def texts_and_targets(rows):
    targets = np.eye(len(TOPICS), dtype=np.float32)[[TOPICS.index(row["topic"]) for row in rows]]
    return [row["question"] for row in rows], targets


def fitted(texts, targets):
    """Each text is a unit."""
    return Ngrams.fit(texts, texts, targets)


@pytest.fixture(scope="module")
def model():
    return fitted(*texts_and_targets(TRAIN))


def spelled(model, texts):
    return model(torch.zeros(len(texts), len(TOPICS)), texts)


def test_it_is_ridge_regression_on_the_tf_idf_of_characters():
    texts = ["wake me at six", "wird es regnen", "明天会下雨吗", "set an alarm", "will it rain rain"]
    targets = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    counts = CountVectorizer(analyzer="char", ngram_range=(1, 4)).fit_transform(f" {t} " for t in texts)
    rows = (counts > 0).sum(axis=0).A1
    weights = TfidfTransformer(sublinear_tf=True, use_idf=False, norm=None).fit_transform(counts).toarray()
    weights *= 1 + np.log(6 / (1 + np.where(rows >= 3, rows, 0)))  # a rarer one counts as unknown
    features = (weights / np.linalg.norm(weights, axis=1, keepdims=True))[:, rows >= 3]
    idf = 1 + np.log(6 / (1 + rows[rows >= 3]))
    kernel = features * (idf / idf.mean()) ** 2 @ features.T
    expected = kernel @ np.linalg.solve(kernel + 0.3 * np.eye(5), targets)
    assert spelled(fitted(texts, targets), texts).numpy() == pytest.approx(expected, abs=5e-3)


def test_case_and_punctuation_change_nothing(model):
    plain, *styled = spelled(model, ["whats the weather", "What's the weather?", " ¿WHATS  THE WEATHER。"])
    assert all(torch.equal(plain, other) for other in styled)
    assert not torch.equal(plain, spelled(model, ["whats the whether"])[0])


def test_unknown_text_leaves_the_choice_to_the_funnel(model):
    known, unknown = spelled(model, [TRAIN[0]["question"], "ნახვამდის და მადლობა"]).norm(dim=1)
    assert unknown < 0.1 * known
    assert spelled(model, ["", "?!", "\ud83d", "word " * 10**6]).isfinite().all()


def test_common_words_alone_state_no_topic(model, monkeypatch):
    vague = ["And?", "And the other one?", "What about that?"]
    monkeypatch.setattr("router_core.pooling.ngrams._PENALTY_POWER", 0)
    equal_penalties = fitted(*texts_and_targets(TRAIN))
    assert max(model.familiarity(vague)) < 0.6 < max(equal_penalties.familiarity(vague))


def test_the_better_part_gets_the_larger_share(model):
    texts, targets = texts_and_targets(HELD_OUT)
    noise = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    useless = model.weighed_on(noise, texts, targets)
    assert useless.shares[0] < 0.1 * useless.shares[1]
    assert (useless(noise, texts).argmax(dim=1).numpy() == targets.argmax(axis=1)).mean() > 0.8
    perfect = model.weighed_on(torch.from_numpy(targets), texts, targets)
    assert perfect.shares[1] < 0.1 * perfect.shares[0]


def test_a_weak_funnel_gets_less_than_its_least_squares_share(model):
    texts, _ = texts_and_targets(HELD_OUT)
    vectors = torch.randn(len(texts), len(TOPICS), generator=torch.Generator().manual_seed(0))
    targets = 0.3 * torch.nn.functional.normalize(vectors) + 0.7 * spelled(model, texts)
    assert model.weighed_on(vectors, texts, targets.numpy()).shares == pytest.approx([0.09, 0.91], abs=1e-3)


def test_its_size_is_known_in_advance_and_bounded(model, monkeypatch):
    texts, targets = texts_and_targets(TRAIN)
    size = sum(array.nbytes for array in vars(model).values())
    assert stored_bytes(texts, texts, len(TOPICS)) == pytest.approx(size, rel=0.01)
    monkeypatch.setattr("router_core.pooling.ngrams._MAX_NGRAMS", 100)
    assert len(fitted(texts, targets).weight) == 100


def test_a_bundle_holds_it_and_routes_by_it(shared):
    assert "ngrams.safetensors" in Bundle.open(shared / "bundle").manifest.file_names()
    router = Router.load(shared / "bundle")
    asked = [q for (q,) in values(shared / "workspace", "SELECT question FROM samples WHERE split = 'test'")]
    routes = router.route(asked)
    router._core.selector._ngrams = None
    assert router.route(asked) != routes


def test_it_is_on_only_with_a_trunk_unless_it_is_asked_for(tiny):
    def uses(funnel, recipe):
        config = shared_config(tiny) | {"funnel": funnel, "experts": {"recipe": recipe}}
        return StudyConfig.parse(config).resolve().funnel.ngrams

    assert [uses({}, "shared"), uses({"ngrams": True}, "independent")] == [True, True]
    assert [uses({}, "independent"), uses({"ngrams": False}, "shared")] == [False, False]
    with pytest.raises(InputError, match="`recipe: paper` has none"):
        TrainConfig.parse(shared_config(tiny) | {"funnel": {"ngrams": True, "recipe": "paper"}})
