"""Workspaces whose runs have made-up results, so that nothing needs training."""

from router_core.data.sample import StudySample
from storage.artifacts import Artifact
from storage.runs import RunRecord
from storage.tables import write_samples, write_table
from storage.warehouse import publish
from storage.workspace import Workspace

ROUTED = {"partition_id": "funnel-L1-k2", "representation": "funnel", "layer": 1, "k": 2, "regime": "plugin"}
CONFIG = {
    "seed": 0,
    "backbone": {"model": "some/model"},
    "sources": [{"path": "/data/my faq.csv"}],
    "experts": {"recipe": "shared", "batch_size": 8, "steps": 50, "total_steps": None},
}


def sample(number, split="test", **fields):
    name = f"{split}-{number:05}"
    own = {"question": f"question {number}", "answer": f"gold {number}", "unit": name, "language": "en"}
    return StudySample(**own | fields, sample_id=name, source="faq", split=split)


def answers(scores, scorer="exact", **fields):
    """One row per score, for the test samples with these numbers."""
    return [
        {
            "sample_id": f"test-{n:05}",
            "expert": f"c{n % 2}",
            "answer": "said",
            "scorer": scorer,
            "score": score,
        }
        | fields
        for n, score in enumerate(scores)
    ]


def made_up_run(folder, samples, tables, bundle="/models/my bundle", notes=(), written=None, **about):
    """`tables` lists (table, SQL columns, rows). `about` may have a `config`, a `title` and a `state`."""
    workspace = Workspace.create(str(folder))
    record, entries = RunRecord.new(workspace), [{"stage": "samples", "key": "samples"}]
    record.start("study", "made-up", about.get("config", CONFIG), bundle, about.get("title"))
    with Artifact(workspace, "samples", "samples").draft({}) as out:
        write_samples(out, samples)
    for number, (table, columns, rows) in enumerate(tables):
        entries.append({"stage": table, "key": str(number), **columns})
        with Artifact(workspace, entries[-1]["stage"], str(number)).draft({}) as out:
            write_table(out, table, rows)
    record.add_artifacts(entries, [])
    for kind, text in notes:
        record.add_note(kind, text)
    if bundle:
        record.add_written({"fingerprint": "f", **(written or {})})
    record.end(about.get("state", "completed"))
    publish(workspace)
    return workspace
