"""Each system's test score in a workspace, and its paired difference from the first run's Funnel experts.

python -m benchmarks.paired WORKSPACE RUN [RUN ...]
"""

import sys
from collections import defaultdict

from router_core.evaluation.bootstrap import bootstrap_mean
from storage.warehouse import query
from storage.workspace import Workspace

ANSWERS = """
SELECT concat_ws(' ', run, coalesce(representation, system)) AS name, unit, score
FROM answers JOIN samples USING (run, sample_id) WHERE run IN $1 ORDER BY name, sample_id
"""


def main(workspace: str, *runs: str) -> None:
    systems = defaultdict(list)
    for row in query(Workspace.open(workspace), ANSWERS, [list(runs)]).to_pylist():
        systems[row["name"]].append(row)
    ours = systems[f"{runs[0]} funnel"]
    units = [row["unit"] for row in ours]
    for name, rows in systems.items():
        own = [row["score"] for row in rows]
        gaps = [a["score"] - score for a, score in zip(ours, own, strict=True)]
        estimates = (bootstrap_mean(values, units, 0) for values in (own, gaps))
        print(name, *(f"{e.score:.3f} ({e.ci_low:.3f} to {e.ci_high:.3f})" for e in estimates), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])
