import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import normalize

from router_core.partition.head import NoveltyVectors, RoutingHead


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def general(rows, step=0):
    """States that vary in 8 of their 24 directions."""
    return NoveltyVectors.whole(3 + step + torch.randn(rows, 24) * torch.tensor([1.0] * 8 + [0.02] * 16))


def averages(tokens, step=0):
    """Means of noisy token states around each prompt's own point."""
    own, noise = torch.randn(2, len(tokens), 24)
    return NoveltyVectors(30 + step + 0.3 * own + 2 * noise / tokens[:, None] ** 0.5, tokens.float())


def fit(vectors, clusters, held_out=400, false_alarms=0.05):
    return RoutingHead.fit(
        vectors,
        torch.nn.functional.one_hot(clusters).float(),
        general(len(vectors)),
        general(held_out),
        false_alarms,
    )


@pytest.mark.parametrize(("width", "offset"), [(16, 0), (400, 0), (16, 300)])
def test_every_training_prompt_keeps_its_cluster_however_ragged_the_clusters(width, offset):
    # With an offset the vectors are nearly parallel, as when a first token drowns the rest.
    vectors, clusters = torch.randn(500, width) + offset, torch.randint(5, (500,))
    assert torch.equal(fit(vectors, clusters)(vectors, general(500)).cluster, clusters)


def test_a_new_prompt_gets_scikit_learns_distance_weighted_vote():
    vectors, clusters, new = torch.randn(500, 16), torch.randint(5, (500,)), torch.randn(100, 16)
    voters = KNeighborsClassifier(15, weights=lambda distance: distance**-2).fit(normalize(vectors), clusters)
    choices = fit(vectors, clusters)(new, general(100))
    assert choices.cluster.tolist() == voters.predict(normalize(new)).tolist()
    assert choices.confidence.tolist() == pytest.approx(voters.predict_proba(normalize(new)).max(1), abs=1e-4)


def test_the_fallback_keeps_its_false_alarm_rate_and_notices_a_small_step_in_a_new_direction():
    head, vectors = fit(torch.randn(500, 4), torch.randint(2, (500,)), held_out=2000), torch.randn(4000, 4)
    assert head(vectors, general(4000)).far.float().mean() == pytest.approx(0.05, abs=0.015)
    assert head(vectors, general(4000, 0.5 * torch.eye(24)[-1])).far.float().mean() > 0.95
    assert head(vectors, general(4000, 0.5 * torch.eye(24)[0])).far.float().mean() < 0.15


@pytest.mark.parametrize("counted", [True, False])
def test_short_prompts_are_no_more_often_far_than_long_ones_only_if_tokens_are_counted(counted):
    def prompts(low, high, step=0):
        found = averages(torch.randint(low, high, (3000,)), step)
        return found if counted else NoveltyVectors.whole(found.vectors)

    vectors = torch.randn(3000, 4)
    head = RoutingHead.fit(vectors, torch.ones(3000, 1), prompts(2, 40), prompts(2, 40), 0.05)
    short, long, foreign = (
        head(vectors, general).far.float().mean()
        for general in (prompts(2, 4), prompts(30, 40), prompts(30, 40, 3 * torch.eye(24)[0]))
    )
    if counted:
        assert (short, long) == pytest.approx((0.05, 0.05), abs=0.025)
        assert foreign > 0.9
    else:
        assert short > 0.5 > 0.1 > foreign


@pytest.mark.parametrize("growth", [-2, 2])
def test_any_length_has_a_distance_whatever_the_validation_lengths_suggest(growth):
    tokens = torch.randint(5, 10, (400,)).float()
    known = NoveltyVectors(30 + torch.randn(400, 24) * tokens[:, None] ** growth / 5**growth, tokens)
    head = RoutingHead.fit(torch.randn(400, 4), torch.ones(400, 1), known, known, 0.05)
    same = NoveltyVectors(known.vectors[:1].expand(3, -1), torch.tensor([1.0, 7.0, 1e6]))
    short, usual, long = head(torch.randn(3, 4), same).distance
    assert 0 < short <= usual <= long < 4 * usual


@pytest.mark.parametrize(("held_out", "false_alarms"), [(0, 0.05), (10, 0.05), (400, 0)])
def test_without_enough_validation_rows_or_when_switched_off_nothing_is_far(held_out, false_alarms):
    head = fit(torch.randn(50, 4), torch.randint(2, (50,)), held_out, false_alarms)
    assert not head(torch.randn(9, 4), NoveltyVectors.whole(torch.randn(9, 24))).far.any()


def test_one_prompt_gets_what_it_gets_in_a_batch():
    torch.manual_seed(0)
    vectors, tokens = torch.randn(260, 8), torch.randint(1, 9, (260,)).float()
    general = NoveltyVectors(1 + torch.randn(260, 12) / tokens[:, None] ** 0.5, tokens)
    head = RoutingHead.fit(
        vectors[:150], torch.eye(3)[torch.arange(150) % 3], general[:150], general[150:200], 0.3
    )
    together = vars(head(vectors, general))
    alone = [vars(head(vectors[row : row + 1], general[row : row + 1])) for row in range(260)]
    torch.testing.assert_close({name: torch.cat([row[name] for row in alone]) for name in together}, together)
    assert together["far"].any()
    assert head.spread.all()


def test_a_bounded_head_keeps_enough_rows_of_a_rare_cluster():
    clusters = torch.cat([torch.arange(2000) % 2, torch.full([20], 2)])
    vectors = 5 * torch.eye(8)[clusters] + torch.randn(2020, 8)
    votes = torch.eye(3)[clusters]
    head = RoutingHead.fit(vectors, votes, general(2020), general(100), 0.05, max_rows=100)
    assert len(head.points) == 100
    assert (head(vectors, general(2020)).cluster == clusters)[-20:].float().mean() >= 0.95


@pytest.mark.parametrize("combined", [True, False])
def test_a_prompt_between_the_clusters_is_far_only_by_the_combined_distance(combined):
    def pooled(rows):
        return 5 * torch.eye(8)[torch.arange(rows) % 2] + 0.3 * torch.randn(rows, 8)

    votes, held_out = torch.eye(2)[torch.arange(500) % 2], pooled(2000) if combined else None
    head = RoutingHead.fit(pooled(500), votes, general(500), general(2000), 0.05, None, held_out)
    between = pooled(1000) + pooled(1001)[1:]
    assert head(pooled(4000), general(4000)).far.float().mean() == pytest.approx(0.05, abs=0.015)
    assert head(pooled(1000), general(1000, 0.5 * torch.eye(24)[-1])).far.float().mean() > 0.95
    assert head(between, general(1000)).far.float().mean() == pytest.approx(1 if combined else 0.05, abs=0.03)

    novelty, reloaded = general(2), RoutingHead(**head.tensors())
    alone = reloaded(between[:1], novelty[:1]).distance
    torch.testing.assert_close(alone, head(between[:2], novelty).distance[:1])


@pytest.mark.parametrize("are_predictions", [True, False])
def test_a_short_vector_is_far_only_if_it_is_a_prediction(are_predictions):
    def pooled(rows):
        return normalize(torch.eye(8)[0] + 0.1 * torch.randn(rows, 8)) * (0.8 + 0.05 * torch.randn(rows, 1))

    training = pooled(500), torch.ones(500, 1), general(500)
    head = RoutingHead.fit(*training, general(2000), 0.05, None, pooled(2000), are_predictions)
    usual, short, novelty = pooled(2000), 0.3 * pooled(2000), general(2000)
    assert head(usual, novelty).far.float().mean() == pytest.approx(0.05, abs=0.02)
    assert head(short, novelty).far.float().mean() == pytest.approx(1 if are_predictions else 0.05, abs=0.02)
    alone = RoutingHead(**head.tensors())(short[:1], novelty[:1]).distance
    torch.testing.assert_close(alone, head(short, novelty).distance[:1])
