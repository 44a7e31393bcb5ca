"""The names in the tables and sentences that people read, and the database that they come from."""

import json
import re

import duckdb
import pytest
from made_up_runs import ROUTED, answers, made_up_run, sample

from flows.commands.summary import print_summary
from storage.report.names import system_labels, with_system_names
from storage.report.page import render_report
from storage.report.summaries import SUMMARIES, summary
from storage.warehouse import run_results

MEAN = {"scorer": "call", "n": 20, "failed": 0, "score": 0.5, "ci_low": 0.25, "ci_high": 0.75}
EXPERTS = {"system": "routed", "representation": "funnel", "layer": 1, "k": 2, "regime": "plugin"}


@pytest.fixture
def workspace(tmp_path):
    tables = []
    for columns, score in [
        ({"system": "routed", **ROUTED}, 1.0),
        ({"system": "single_adapter", "regime": "all_layers"}, 0.5),
        ({"system": "base"}, 0.0),
    ]:
        tables.append(("answers", columns, answers([score] * 20, "call")))
        tables.append(("scores", columns, [MEAN | {"source": s, "score": score} for s in ("faq", "overall")]))
        tables.append(("compute", columns, [{"part": "adapters", "steps": 9, "seconds": 1.0}]))
    choices = [
        ("ship", "experts", True),
        ("ship", "single_adapter", False),
        ("single_adapter rate", "1", True),
    ]
    rows = [{"setting": s, "value": v, "chosen": chosen, "reason": "why"} for s, v, chosen in choices]
    samples = [sample(n, language=["en", "de"][n % 2]) for n in range(20)]
    return made_up_run(tmp_path, samples, [*tables, ("choices", {}, rows)])


def test_a_system_has_one_name_in_the_terminal_and_in_the_report(workspace, capsys, monkeypatch):
    monkeypatch.setattr("storage.report.page._vega", lambda workspace: "")
    names = ["Experts (2)", "One adapter", "Base model"]
    with run_results(workspace) as results:
        scores, languages = summary(results, "scores"), summary(results, "languages")
        page = re.sub(r"<script.*?</script>", "", render_report(results, workspace).decode(), flags=re.S)
    assert [row["system"] for row in scores] == names
    assert list(scores[0]) == ["system", "measure", "questions", "score", "95% interval"]
    assert set(languages[0]) == {"measure", "language", "questions", *names}
    assert "An answer counts as right if it makes the same call with the same arguments." in page

    print_summary(workspace.root, results.run_id, *SUMMARIES, verdict=True)
    for text in (capsys.readouterr().out, re.sub(r"<.*?>", " ", page)):
        assert all(name in text for name in names) and "Experts (2) beats one adapter" in text
        assert re.findall(r"routed|single_adapter|all_layers|\bL1\b|\bk2\b", text) == []


def test_a_setting_is_shown_only_where_it_differs():
    base = dict.fromkeys(EXPERTS) | {"system": "base"}
    systems = [EXPERTS, EXPERTS | {"k": 4}, EXPERTS | {"layer": 0}, base]
    assert with_system_names(systems) == [
        {"system": "Experts (2)", "layer": 1},
        {"system": "Experts (4)", "layer": 1},
        {"system": "Experts (2)", "layer": 0},
        {"system": "Base model", "layer": None},
    ]
    systems = [EXPERTS, EXPERTS | {"representation": "average", "regime": "all_layers"}]
    systems += [base | {"system": "single_adapter", "k": k, "regime": "all_layers"} for k in (2, 4)]
    assert system_labels([*systems, base | {"system": "adapter MyLoRA"}]) == [
        "Experts (2), funnel, plugin",
        "Experts (2), average, all_layers",
        "One adapter, K = 2",
        "One adapter, K = 4",
        "Adapter MyLoRA",
    ]


def test_a_database_of_another_version_is_rebuilt_for_reading_and_not_overwritten(cli, workspace, tmp_path):
    def questions():
        query = "SELECT sum(n) AS n FROM language_scores"
        return json.loads(cli("sql", query, "--workspace", tmp_path, "--format=json"))[0]["n"]

    file = tmp_path / "results.duckdb"
    with duckdb.connect(file) as database:
        database.execute("DELETE FROM stored.answers WHERE score = 0")
    assert questions() == 40  # so this version's file is read as it is
    with duckdb.connect(file) as database:
        database.execute("DROP VIEW main.language_scores; COMMENT ON TABLE stored.runs IS NULL")
    content = file.read_bytes()
    assert (questions(), file.read_bytes()) == (60, content)
