"""`describe`, and the profile that it reads."""

import json
import subprocess
import sys

import numpy as np
import pytest
from studies import values
from test_names import row
from tiny import DEMO_ROWS

from flows.export import export
from router_core.errors import InputError
from router_core.evaluation.profiles import score_experts, typical_first


def described(cli, *arguments):
    return {expert["id"]: expert for expert in json.loads(cli("describe", *arguments, "--format=json"))}


def test_sizes_scores_and_prompts_are_those_of_the_run(cli, shared):
    workspace = shared / "workspace"
    experts = described(cli, shared / "bundle", "--workspace", workspace)
    members = values(
        workspace,
        "SELECT 'c' || cluster, question FROM assignments JOIN samples USING (sample_id) "
        "WHERE split = 'train'",
    )
    paired = values(
        workspace,
        "SELECT a.expert, count(*), avg(a.score), avg(b.score) "
        "FROM answers a JOIN answers b USING (sample_id) "
        "WHERE a.system = 'routed' AND b.system = 'single_adapter' GROUP BY ALL",
    )
    assert len(paired) >= 3
    for expert_id, *expected in paired:
        (score,) = experts[expert_id]["scores"]
        assert [score["n"], score["score"], score["one_adapter"]] == pytest.approx(expected)
    trunk = experts.pop("trunk")
    assert (trunk["rows"], trunk["fallback"]) == (len(members), True)
    for expert_id, expert in experts.items():
        own = [question for cluster, question in members if cluster == expert_id]
        assert expert["rows"] == sum(expert["languages"].values()) == len(own)
        assert len(expert["typical"]) == 5
        assert set(expert["typical"]) <= set(own)


def test_prompts_are_in_a_bundle_only_on_request(cli, shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join((shared / "bundle" / name).read_text() for name in ("profile.json", "README.md"))
    assert not any(found["question"] in text for found in DEMO_ROWS)
    assert described(cli, shared / "bundle")["c0"]["typical"] == []
    with pytest.raises(InputError, match="no workspace at 'workspace'"):
        cli("describe", shared / "bundle", "--workspace=workspace")
    export("shown", str(shared / "workspace"), examples=2)
    shown = described(cli, "shown")["c0"]["typical"]
    monkeypatch.chdir(shared)
    assert shown == described(cli, "bundle")["c0"]["typical"][:2]


def test_the_table_needs_no_torch_and_says_how_to_see_prompts(shared, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from flows.cli import main; main()"
    command = [sys.executable, "-c", code, "describe", shared / "bundle"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "training rows, the fallback" in done.stdout
    assert "One adapter" in done.stdout
    assert "--examples" in done.stderr


def test_typical_rows_are_central_and_from_different_units():
    angles = np.array([1.2, -1.2, 1.0, -1.0, 0.0, 0.01, 0.2, -0.2])
    rows = [row(str(angle), unit="same" if abs(angle) < 0.1 else str(angle)) for angle in angles]
    ordered = typical_first(rows, np.stack([np.cos(angles), np.sin(angles)], axis=1))
    assert ordered[0].question == "0.0"
    assert {own.question for own in ordered[1:3]} == {"0.2", "-0.2"}
    assert sorted(ordered, key=rows.index) == rows


def test_scores_are_paired_on_the_rows_that_both_sides_have():
    rows = [row(str(number)) for number in range(12)]

    def answers(*scores):
        return {
            r.sample_id: {"expert": "c0", "scorer": "judge", "score": s}
            for r, s in zip(rows, scores, strict=True)
        }

    (score,) = score_experts(rows, answers(None, 0, *[1] * 10), answers(1, None, *[0.75] * 10))["c0"]
    assert score.cells() == ["judge", "10", "1.000", "0.750", "+0.250 (+0.250 to +0.250)"]
