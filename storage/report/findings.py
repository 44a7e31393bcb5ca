"""What a run found, in plain words."""

from collections.abc import Iterator

from router_core.evaluation.judge import JUDGE
from storage.report.names import Row, partition_name, several
from storage.report.summaries import setting_title
from storage.warehouse import RunResults

_RULES = {
    "call": "counts as right if it makes the same call with the same arguments",
    "endpoint": "counts as right if it calls the same function",
    "choice": "counts as right if it picks the same option",
    "exact": "counts as right if it is the gold answer, apart from case, quotes and a final mark",
    "option": "counts as right if it picks the same of the question's options",
    "number": "counts as right if it gives the same final result",
    "json": "counts as right if it is JSON with the same values",
    "sql": "counts as right if it is SQL with the same syntax tree",
    "tree": "counts as right if it is a parse with the same labels, words and nesting",
    "chrf": "scores from 0 to 1, by the character n-grams that it shares with the gold answer (chrF)",
    JUDGE: "counts as right if the judge accepts it",
}


def general_findings(results: RunResults, runs: list[Row]) -> Iterator[str]:
    for run in runs:
        if run["state"] != "completed":
            yield f"The {run['flow']} flow's state is {run['state']}; only its finished stages are shown."
            yield from filter(None, [run["error"]])
    for row in results.rows("summary_choices"):
        if row["chosen"] and row["setting"] != "ship":  # the verdict says what was shipped
            yield f"The run set {setting_title(row['setting'])} to {row['value']}: {row['reason']}."
    yield from _clusters(results)
    yield from _scorers(results.rows("summary_scorers"))
    yield from _latency(results.rows("summary_latency"), runs[-1]["model"])
    for row in results.rows("report_failures"):
        what = "answers" if row["asked"] == "judge" else "samples"
        yield f"The {row['asked']} failed on {row['rows']:,} {what} ({row['failure']}), which are left out."
    if any(row["scorer"] == JUDGE and row["n"] for row in results.rows("report_scores")):
        yield (
            f"Answers other than function calls were judged by {runs[0]['judge']}, and the scores are only "
            "as good as that judge."
        )


def _scorers(rows: list[Row]) -> Iterator[str]:
    sources: dict[str, dict[str, None]] = {}
    for row in rows:
        sources.setdefault(row["scorer"], {})[row["source"]] = None
    for scorer, names in sources.items():
        subject = f"In {', '.join(names)}, an answer" if len(sources) > 1 else "An answer"
        yield f"{subject} {_RULES.get(scorer, f'is scored by the function {scorer}')}."


def _clusters(results: RunResults) -> Iterator[str]:
    rows = results.rows("report_ari")
    partitions: dict[str, Row] = {}
    for row in rows:
        partitions.setdefault(row["partition_id"], dict(row))[row["against"]] = row["ari"]
    # Purity rises with K by itself, so it is compared within one K.
    by_topic = [
        partition
        for partition in partitions.values()
        if "topic" in partition and partition["k"] == rows[0]["k"]
    ]
    ranked = sorted(by_topic, key=lambda partition: -partition["purity"])
    bests = [
        next(c for c in ranked if c["representation"] == name)
        for name in dict.fromkeys(c["representation"] for c in ranked)
    ]
    if bests:
        purities = "; ".join(f"{best['purity']:.2f} with {partition_name(best)}" for best in bests)
        yield (
            f"Topic purity on {bests[0]['size']:,} {bests[0]['split']} rows in {bests[0]['k']} clusters"
            f"{', for each representation at its best layer' if several(rows, 'layer') else ''}: {purities}. "
            f"Without any clustering it is {bests[0]['floor']:.2f}."
        )
    for partition in bests or partitions.values():
        if aris := {
            label: partition[label]
            for label in ("topic", "language", "source", "format")
            if label in partition
        }:
            leader = max(aris, key=aris.__getitem__)
            verdict = f"follow {leader} most" if aris[leader] >= 0.1 else "follow none of the labels"
            yield (
                f"With {partition_name(partition)}, the clusters {verdict} (ARI: "
                f"{', '.join(f'{k} {v:.2f}' for k, v in aris.items())})."
            )
    if any("encoder:" in (source["topics from"] or "") for source in results.rows("report_sources")):
        yield (
            "Some topics are the sentence encoder's nearest category. Such tags are rough, and favour that "
            "encoder's own clusters."
        )


def _latency(timings: list[Row], model: str) -> Iterator[str]:
    prefills = [row for row in timings if row["stage"] == "prefill" and row["method"] != "none"]
    if prefills:
        tokens = min({row["tokens"] for row in prefills}, key=lambda length: abs(length - 256))
        ratios = ", ".join(
            f"{r['method']} {r['x no routing']:.2f}x" for r in prefills if r["tokens"] == tokens
        )
        yield f"Time to the first token of {model} at {tokens} tokens, against a fixed adapter: {ratios}."
