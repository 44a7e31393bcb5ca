"""What `train` ships."""

import pytest

from router_core.evaluation.selection import choose_what_to_ship


def chosen(candidates):
    (one,) = (candidate for candidate in candidates if candidate.chosen)
    return one


@pytest.mark.parametrize(
    ("wins", "losses", "units", "value", "words"),
    [
        (30, 10, 200, "experts", "a lead beyond"),
        (21, 19, 200, "single_adapter", "no lead beyond"),
        (0, 0, 200, "single_adapter", "no lead beyond"),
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
