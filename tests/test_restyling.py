"""Training questions that the router reads with another case or final mark."""

import json

import pytest
from studies import shared_config

from flows.config import StudyConfig
from flows.pipeline import pipeline
from flows.planning.plan import plan_study
from router_core.data.sample import StudySample
from router_core.pooling.restyling import restyle
from tasks.engine.step import with_inputs
from tasks.stages.pooling.states import States


def variants(question, share=1.0):
    rows = (
        StudySample(question, "a", sample_id=str(n), source="s", split="train", unit="u") for n in range(300)
    )
    return [restyle(row, share).question for row in rows]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is it late?", {"is it late?", "Is it late", "is it late"}),
        ("go", {"Go", "go?", "go.", "go!", "Go?", "Go.", "Go!"}),
        ("下雨吗\uff1f", {"下雨吗\uff1f", "下雨吗"}),
        ("?", {"?"}),
    ],
)
def test_only_the_first_letter_and_the_final_mark_change(question, expected):
    assert set(variants(question)) == expected


def test_the_share_is_kept_and_a_row_always_gets_the_same_variant():
    assert variants("go", 0.25).count("go") / 300 == pytest.approx(0.75, abs=0.07)
    assert variants("go", 0.25) == variants("go", 0.25)
    assert set(variants("go", 0)) == {"go"}


def test_it_changes_the_states_of_training_rows_only_and_only_with_a_trunk(tiny):
    def shares(recipe):
        config = shared_config(tiny) | {"experts": {"recipe": recipe}}
        steps = pipeline(plan_study(StudyConfig.parse(config), "partition"), decide=lambda choice: None)
        (states,) = (step for step in with_inputs(steps.heads).values() if isinstance(step, States))
        return [states.restyled_share(split) for split in ("train", "validation", "test")]

    assert (shares("shared"), shares("independent")) == ([0.5, 0, 0], [0, 0, 0])


def test_a_run_restyles_its_training_shards(shared):
    recipes = [
        json.loads(path.read_bytes()) for path in shared.glob("workspace/artifacts/shards/*/manifest.json")
    ]
    shares = {(recipe["arguments"]["split"], recipe["arguments"].get("restyle", 0)) for recipe in recipes}
    assert shares == {("train", 0.5), ("validation", 0), ("test", 0)}
