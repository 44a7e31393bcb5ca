"""How well each system answers (the paper's Tables 2, 4 and 5, and Figure 5)."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import altair as alt

from router_core.bundle.manifest import BASE
from router_core.evaluation.scorers import graded_scorers
from storage.report.experts import ExpertNames, best_of, which_experts
from storage.report.names import (
    ONE_ADAPTER,
    SYSTEMS,
    Row,
    measure_title,
    several,
    system_labels,
    with_system_names,
)
from storage.report.parts import DATA, Figure, Table, by_method, method_name
from storage.report.summaries import SUMMARIES, summary
from storage.report.verdict import answers_by_system, best_routed, scored
from storage.warehouse import RunResults

_SYSTEM_COLUMNS = ("system", "representation", "layer", "k")
_REGIMES = {"all_layers": ": adapters on all layers", "plugin": ": plugin adapters", None: ""}


def accuracy(results: RunResults) -> Iterator[Figure | Table]:
    scores = results.rows("report_scores")
    for row, label in zip(scores, system_labels(scores), strict=True):
        row["method"] = method_name(row["representation"] or row["system"])
        row["name"] = label
        row["measure"] = measure_title(row["scorer"])
    # `accuracy` pools all right-or-wrong scorers, and is shown in their place.
    pooled = any(row["scorer"] == "accuracy" for row in scores)
    scores = [
        r
        for r in scores
        if r["source"] != "overall" or not pooled or r["scorer"] in ("accuracy", *graded_scorers())
    ]
    overall = [row for row in scores if row["source"] == "overall" and row["n"]]
    if overall:
        yield _intervals(results, overall)
    for regime in sorted({row["regime"] for row in scores} - {None}) or ([None] if scores else []):
        yield _table(regime, [row for row in scores if row["regime"] in (None, regime)])
    yield from _by_expert(results)
    if by_language := summary(results, "languages"):
        caption = "Means over all sources. A mean of few questions is rough."
        yield Table("languages", SUMMARIES["languages"].title, caption, by_language)
    if several(plugins := [row for row in overall if row["regime"] == "plugin"], "layer"):
        yield _by_layer(results, plugins)


def _intervals(results: RunResults, rows: list[Row]) -> Figure:
    failed = max(row["failed"] for row in rows)
    base = alt.Chart().encode(
        y=alt.Y("name:N", title=None, sort=list(dict.fromkeys(row["name"] for row in rows))),
        color=by_method(results, "method", rows).legend(None),
        tooltip=_tooltip(),
    )
    chart = alt.layer(
        base.mark_rule(strokeWidth=2).encode(x=alt.X("ci_low:Q", title=None), x2="ci_high:Q"),
        base.mark_circle(size=70, opacity=1).encode(x="score:Q"),
        data=DATA,
    )
    return Figure(
        "accuracy",
        "Scores over all sources",
        "Means on the test split, with 95% bootstrap intervals."
        + (f" Up to {failed:,} questions per system have no verdict, and are left out." if failed else ""),
        chart.properties(width=340, height=alt.Step(18)).facet("measure:N").resolve_scale(x="independent"),
        rows,
    )


def _table(regime: str | None, scores: list[Row]) -> Table:
    lone_source = len({row["source"] for row in scores}) == 2
    shown = [row for row in scores if not (lone_source and row["source"] == "overall")]
    rows: dict[str, Row] = {}
    systems = with_system_names([{column: row[column] for column in _SYSTEM_COLUMNS} for row in shown])
    for row, system in zip(shown, systems, strict=True):
        cell = (
            f"{row['score']:.3f}\n{row['ci_low']:.2f} to {row['ci_high']:.2f}" if row["n"] else "no verdict"
        )
        cell += f"\n{row['failed']} failed" if row["failed"] else ""
        column = f"{row['source']}\n{row['measure']}\n{row['n'] + row['failed']} questions"
        rows.setdefault(row["name"], system)[column] = cell
    caption = "Each mean with its 95% interval. A failed verdict counts neither as right nor as wrong."
    return Table(
        f"scores-{regime or 'base'}", f"Scores by source{_REGIMES[regime]}", caption, list(rows.values())
    )


def _by_expert(results: RunResults) -> Iterator[Table]:
    if not (candidates := best_routed(results)):
        return
    names, answers = ExpertNames.of(results), answers_by_system(results, best_of(candidates))
    systems = {"score": scored(answers["routed"])}
    if single := next((system for system in ONE_ADAPTER if system in answers), None):
        systems[SYSTEMS[single]] = scored(answers[single])
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for sample_id, row in answers["routed"].items():
        if all(sample_id in own for own in systems.values()):
            groups[row["expert"], measure_title(row["scorer"])].append(sample_id)
    # An expert that no test row reached is listed too.
    ids = {row["expert"] for row in answers["routed"].values()} | {
        *(names.by_id if names.shipped else ())
    } - {BASE}
    groups |= {(expert_id, ""): [] for expert_id in ids - {expert_id for expert_id, _ in groups}}
    rows = [
        {"expert": names.expert(expert_id), "test rows": len(group)}
        | {
            title: f"{fmean(own[sample_id]['score'] for sample_id in group):.3f}" if group else None
            for title, own in systems.items()
        }
        | {"measure": measure}
        for (expert_id, measure), group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    caption = [
        "Each expert's mean on the test rows that it answered. A mean of few rows is rough.",
        *([f"{SYSTEMS[single]} is scored on the same rows."] if single else []),
        *which_experts(candidates),
    ]
    yield Table("experts", "Scores by expert", " ".join(caption), rows)


def _by_layer(results: RunResults, plugins: list[Row]) -> Figure:
    rows = [row | {"line": f"{row['method']} {row['k']}", "K": row["k"] or "any"} for row in plugins]
    base = alt.Chart().encode(
        x=alt.X("layer:O", axis={"labelAngle": 0}),
        xOffset="line:N",
        color=by_method(results, "method", rows),
        detail="line:N",
        tooltip=_tooltip(),
    )
    style = {"strokeDash": "K:N"} if several(plugins, "k") else {}
    chart = alt.layer(
        base.mark_rule(opacity=0.5).encode(
            y=alt.Y("ci_low:Q", title=None, scale={"zero": False}), y2="ci_high:Q"
        ),
        base.mark_line(point=True).encode(y="score:Q", **style),
        data=DATA,
    )
    return Figure(
        "plugin-by-layer",
        "Plugin scores by layer",
        "The adapters sit above the layer, so a deeper one leaves fewer blocks to train.",
        chart.properties(width=380, height=240).facet("measure:N").resolve_scale(y="independent"),
        rows,
    )


def _tooltip() -> list[alt.Tooltip]:
    return [
        alt.Tooltip("name:N"),
        *(alt.Tooltip(f"{name}:Q", format=".3f") for name in ("score", "ci_low", "ci_high")),
        alt.Tooltip("n:Q"),
    ]


def coverage(results: RunResults) -> Iterator[Figure | Table]:
    if not (rows := results.rows("summary_coverage")):
        return
    caption = (
        "With “serve --handover”, a larger model gets the prompts that are far from the training data, and "
        "those whose answer is unsure. Each threshold is set on the validation split."
    )
    yield Table("coverage", SUMMARIES["coverage"].title, caption, summary(results, "coverage"))
    percent = {"format": "%"}
    chart = (
        alt.Chart(DATA, width=360, height=220)
        .mark_line(point={"size": 12})
        .encode(
            x=alt.X("share:Q", title="share that the bundle answers", axis=percent, scale={"domain": [0, 1]}),
            y=alt.Y("accuracy:Q", title="accuracy of those answers", axis=percent, scale={"zero": False}),
            tooltip=[alt.Tooltip(f"{name}:Q", format=".1%") for name in rows[0]],
        )
    )
    if points := [row for row in rows if row["share"]]:
        yield Figure(
            "coverage-curve", "Accuracy against share", "One point per target accuracy.", chart, points
        )
