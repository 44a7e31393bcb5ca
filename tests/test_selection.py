"""Which learning rate `single_adapter` gets, and what `train` ships."""

import pytest

from router_core.evaluation.selection import choose_rate, choose_what_to_ship


def chosen(candidates):
    (one,) = (candidate for candidate in candidates if candidate.chosen)
    return one


def test_the_rate_is_chosen_by_score_and_then_by_loss():
    scores = {"0.5": {"x": 1.0, "y": 0.0}, "1": {"x": 1.0, "y": 1.0}, "2": {"x": 1.0, "y": 1.0}}
    assert chosen(choose_rate(scores, {"0.5": 0.1, "1": 0.3, "2": 0.2})).value == "2"


@pytest.mark.parametrize(("best", "advice"), [("5e-05", "No lower"), ("0.0001", ""), ("0.0002", "No higher")])
def test_a_best_rate_at_the_end_of_the_range_is_pointed_out(best, advice):
    rates = ["5e-05", "0.0001", "0.0002"]
    reason = chosen(choose_rate({r: {"x": float(r == best)} for r in rates}, dict.fromkeys(rates, 0))).reason
    assert advice in reason and ("single_adapter_rates" in reason) == bool(advice)


@pytest.mark.parametrize(
    ("wins", "losses", "units", "value", "words"),
    [
        (30, 10, 200, "experts", "routing pays"),
        (21, 19, 200, "single_adapter", "does not pay"),
        (0, 0, 200, "single_adapter", "does not pay"),
        (10, 30, 200, "single_adapter", "-0.100 against one adapter"),
        (30, 0, 5, "single_adapter", "too few"),
    ],
)
def test_the_experts_are_shipped_only_with_a_lead_beyond_the_noise(wins, losses, units, value, words):
    ids = [str(row) for row in range(200)]
    experts = {name: float(row < wins) for row, name in enumerate(ids)}
    single = {name: float(row >= 200 - losses) for row, name in enumerate(ids)}
    found = chosen(choose_what_to_ship(experts, single, {name: str(int(name) % units) for name in ids}, 0))
    assert found.value == value and words in found.reason


def test_a_question_without_a_verdict_counts_for_neither_side():
    experts, single = ({str(row): score for row in range(40)} for score in (1.0, 1.0))
    single |= dict.fromkeys(map(str, range(20)))
    found = chosen(choose_what_to_ship(experts, single, {name: name for name in experts}, 0))
    assert (found.value, found.score) == ("single_adapter", 1)
