"""A small study on a tiny model, and ways to look at what it did."""

from collections import Counter
from pathlib import Path

from tiny import DEMO_ROWS, REQUESTS, write_jsonl

from flows.runtime import run
from storage.runs import all_runs
from storage.warehouse import connect, query
from storage.workspace import Workspace


def small_config(folder, model, **changes):
    """Two sources, three formats and five languages."""
    quiz = [
        {"question": f"What is {i} + 1?", "answer": f"{i + 1}", "topic": "sums", "language": "en"}
        | ({"choices": [f"{i + 1}", "nothing"], "answer": "A"} if i % 2 else {})
        for i in range(70)
    ]
    return {
        "name": "small",
        "backbone": {
            "model": model,
            "max_tokens": 128,
            "max_answer_tokens": 4,
            "max_cut_rows": 1,
            "shard_mb": 0.1,
            "device": "cpu",
        },
        "sources": [
            {"name": "calls", "path": str(write_jsonl(folder / "calls.jsonl", DEMO_ROWS[::7]))},
            {"name": "quiz", "path": str(write_jsonl(folder / "quiz.jsonl", quiz))},
        ],
        "representations": ["funnel"],
        "layers": [1],
        "funnel": {"recipe": "paper", "width": 8, "epochs": 2},
        "partition": {"k": [3], "reducer": "none"},
        "experts": {"recipe": "independent", "steps": 2, "baselines": [], "learning_rate": 0.01},
        "compute": {"retry_seconds": 0},
    } | changes


def rows(workspace, sql):
    return query(Workspace.open(str(workspace)), sql).to_pylist()


def values(workspace, sql):
    return [tuple(row.values()) for row in rows(workspace, sql)]


def write_report(folder):
    """Of the last run, if that was a direct one."""
    workspace = Workspace.open(str(folder))
    assert run.write_report(workspace, all_runs(workspace)[-1].run["run_id"], completed=True)


def written(workspace):
    """Each finished artifact, as `stage/key`, with the time of its writing."""
    manifests = Path(workspace).glob("artifacts/*/*/manifest.json")
    return {(f"{m.parent.parent.name}/{m.parent.name}", m.stat().st_mtime_ns) for m in manifests}


def stages_built(workspace, before):
    """How many artifacts of each stage are new. Any number of shards counts as one."""
    counts = Counter(name.split("/")[0] for name, _ in written(workspace) - before)
    return Counter({stage: 1 if stage == "shards" else n for stage, n in counts.items()})


def tables(workspace):
    """All that a study has found."""
    names = ("funnel_curves", "assignments", "routes", "adapters", "answers", "scores")
    with connect(Workspace.open(str(workspace))) as database:
        return {name: database.sql(f"FROM {name} ORDER BY ALL").fetchall() for name in names}


def served_config(tiny):
    return {
        "name": "served",
        "backbone": {
            "model": tiny("llama"),
            "max_tokens": 128,
            "max_answer_tokens": 8,
            "max_cut_rows": 1,
            "device": "cpu",
        },
        "sources": [{"path": str(REQUESTS), "limit": 600}],
        "layers": [1],
        "funnel": {"width": 16, "epochs": 3},
        "encoder": {"model": tiny("xlm_roberta")},
        "partition": {"k": [3], "reducer": "none"},
        "experts": {
            "steps": 3,
            "trunk_share": 0.1,  # so that each expert gives its own replies, and a test sees the wrong one
            "learning_rate": 0.01,
            "baselines": [],
            "regimes": ["plugin", "all_layers"],
        },
        "routing": {"method": "head", "false_alarms": 0.15},
    }


def shared_config(tiny):
    experts = {"total_steps": 24, "learning_rate": 0.01, "baselines": ["single_adapter"], "ship": "experts"}
    return served_config(tiny) | {"representations": ["funnel"], "experts": experts}
