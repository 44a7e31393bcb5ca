"""Training questions that the router reads with another case or final mark."""

import json
import shutil

import pytest
from studies import shared_config, values

from flows.config import StudyConfig, TrainConfig
from flows.study import study
from router_core.data.sample import StudySample
from router_core.pooling.restyling import restyle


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


def test_it_is_a_default_only_with_a_trunk(tiny):
    config = shared_config(tiny)
    assert TrainConfig.parse(config).resolved_funnel.restyle == 0.5
    assert not TrainConfig.parse(config | {"funnel": {"restyle": 0}}).resolved_funnel.restyle
    assert not TrainConfig.parse(config | {"experts": {"recipe": "independent"}}).resolved_funnel.restyle


def test_it_changes_the_states_of_training_rows_only(shared, tiny, tmp_path):
    workspace = shutil.copytree(shared / "workspace", tmp_path / "workspace")
    config = shared_config(tiny) | {"name": "restyled"}
    before = set(workspace.glob("artifacts/shards/*"))
    study(
        StudyConfig.parse(config | {"funnel": config["funnel"] | {"restyle": 1}}), str(workspace), "partition"
    )
    manifests = [(folder / "manifest.json") for folder in set(workspace.glob("artifacts/shards/*")) - before]
    assert {json.loads(path.read_bytes())["arguments"]["split"] for path in manifests} == {"train"}
    losses = values(workspace, "SELECT DISTINCT loss FROM funnel_curves WHERE epoch = 1 AND split = 'train'")
    assert len(losses) == 2
