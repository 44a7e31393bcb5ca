"""How good the clusters are (the paper's Figures 3, 4, 10 and 11, and Table 3), and what that depends on."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import altair as alt

from storage.report.experts import ExpertNames
from storage.report.names import Row, partition_name, partition_names, several, without_equal_settings
from storage.report.parts import DATA, OTHER, Figure, Table, by_method, label_colours, palette
from storage.warehouse import RunResults


def ari_by_layer(results: RunResults) -> Iterator[Figure]:
    if not (rows := results.rows("report_ari")):
        return
    with_k = several(rows, "k")
    rows = [
        row | {"panel": f"against {row['against']}" + (f", K = {row['k']}" if with_k else "")} for row in rows
    ]
    base = alt.Chart().encode(
        y=alt.Y("ari:Q", title="ARI"),
        color=by_method(results, "representation", rows),
        tooltip=["representation:N", "layer:O", alt.Tooltip("ari:Q", format=".3f")],
    )
    layers = (
        base.transform_filter("isValid(datum.layer)")
        .mark_line(point={"size": 60})
        .encode(x=alt.X("layer:O", axis={"labelAngle": 0}))
    )
    encoder = base.transform_filter("!isValid(datum.layer)").mark_rule(strokeDash=[5, 3], strokeWidth=2)
    layerless = {row["layer"] is None for row in rows}
    marks = [encoder if alone else layers for alone in sorted(layerless)]
    yield Figure(
        "ari",
        "ARI by layer",
        "An ARI of 1 means that the clusters match the label, and 0 that they are unrelated to it. Measured "
        f"on the {rows[0]['split']} split."
        + " The external encoder has no layer, so it is a dashed line."
        * (True in layerless),
        alt.layer(*marks, data=DATA).properties(width=200, height=190).facet("panel:N", columns=4),
        rows,
    )


def purity(results: RunResults) -> Iterator[Figure | Table]:
    if not (clusters := results.rows("report_purity")):
        return
    experts, names, mixes = ExpertNames.of(results), partition_names(clusters), results.rows("report_mix")
    for row in clusters:
        row["name"] = experts.cluster(row) + ("" if experts.is_shipped(row) else f" {row['topic']}")
    for kind in ("language", "format"):
        if several(mix := [row for row in mixes if row["kind"] == kind], "label") or kind == "language":
            yield _purity_with_mix(kind, clusters, mix, names, label_colours(results, kind))

    if shipped := [row for row in clusters if experts.is_shipped(row)]:
        rows = [
            {
                "expert": c["name"],
                "topic": c["topic"],
                "purity": f"{c['purity']:.2f}",
                "languages": c["languages"],
            }
            for c in shipped
        ]
        caption = "Each expert's most common topic, and that topic's share. Measured on the training split."
        yield Table("purity-experts", "The experts' topics and languages", caption, rows)
    if others := [row for row in clusters if not experts.is_shipped(row)]:
        yield _purity_table(others, names)


def _purity_table(clusters: list[Row], names: dict[str, str]) -> Table:
    columns = {f"c{cluster}": None for cluster in range(max(row["k"] for row in clusters))}
    table: dict[str, Row] = {}
    for row in clusters:
        cells = table.setdefault(row["partition_id"], {"partition": names[row["partition_id"]], **columns})
        cells[f"c{row['cluster']}"] = f"{row['topic']}\n{row['purity']:.2f} / {row['languages']}"
    caption = (
        "Each cell shows a cluster's most common topic, then its purity / its number of languages. "
        "Measured on the training split."
    )
    return Table("purity-table", "Topic, purity and languages", caption, list(table.values()))


def _purity_with_mix(
    kind: str, clusters: list[Row], mix: list[Row], names: dict[str, str], colours: dict[str, str]
) -> Figure:
    counts: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for row in mix:
        label = row["label"] if row["label"] in colours else OTHER
        counts[row["partition_id"], row["cluster"]][label] += row["n"]
    rows = [
        {
            "partition": names[c["partition_id"]],
            "number": c["cluster"],
            "cluster": c["name"],
            "purity": round(c["purity"], 3),
            "label": label,
            "rows": n,
            "part": c["purity"] * n / c["size"],
        }
        for c in clusters
        for label, n in counts[c["partition_id"], c["cluster"]].items()
    ]
    bars = (
        alt.Chart(DATA, width=190, height=alt.Step(17))
        .mark_bar()
        .encode(
            x=alt.X("part:Q", title="topic purity", scale={"domain": [0, 1]}, axis={"tickCount": 4}),
            y=alt.Y(
                "cluster:N", title=None, sort=alt.EncodingSortField("number", "min"), axis={"labelLimit": 180}
            ),
            color=alt.Color("label:N", title=kind, scale=palette(colours, (row["label"] for row in rows))),
            tooltip=["cluster:N", "purity:Q", alt.Tooltip("label:N", title=kind), "rows:Q"],
        )
    )
    return Figure(
        f"purity-{kind}",
        f"Topic purity and {kind} mix",
        "A bar's length is the share of the cluster's most common topic. Its colours show the cluster's "
        f"{kind}s. Measured on the training split.",
        bars.facet(alt.Facet("partition:N", sort=list(names.values())), columns=3).resolve_scale(
            x="independent", y="independent"
        ),
        rows,
    )


def sensitivity(results: RunResults) -> Iterator[Figure | Table]:
    if not (settings := results.rows("summary_sensitivity")):
        return
    stability = "Stability is the ARI between two seeds' clusters: 1 if the seed changes nothing."
    rows = [
        row
        | {"line": partition_name(row), "measure": measure, "value": row[measure]}
        | {"place": "no layer" if row["layer"] is None else f"layer {row['layer']}"}
        for row in settings
        for measure in ("topic purity", "stability")
        if row[measure] is not None
    ]
    if several(rows, "k"):
        lines = (
            alt.Chart(DATA, width=360, height=200)
            .mark_line(point=True)
            .encode(
                x=alt.X("k:O", title="K", axis={"labelAngle": 0}),
                y=alt.Y("value:Q", title=None),
                color=by_method(results, "representation", rows),
                strokeDash=alt.StrokeDash("reducer:N", sort="descending"),
                detail="line:N",
                tooltip=["line:N", "k:O", "reducer:N", "value:Q"],
            )
        )
        caption = (
            "Means over the seeds, on the test split. Purity tends to rise with K even if the clusters are "
            f"no better. {stability}"
        )
        panels = (
            {"row": alt.Row("place:N", sort=alt.EncodingSortField("layer"))} if several(rows, "layer") else {}
        )
        chart = lines.facet(column="measure:N", **panels)
        yield Figure("sensitivity", "Sensitivity to K", caption, chart, rows)
    caption = (
        f"Purity is the mean over the seeds, with the lowest and highest, on the test split. {stability}"
    )
    yield Table("sensitivity-table", "K, reducers and seeds", caption, without_equal_settings(settings))


def funnel_curves(results: RunResults) -> Iterator[Figure]:
    if rows := results.rows("report_curves"):
        epochs = sorted({row["epoch"] for row in rows})
        ticks = epochs[:: math.ceil(len(epochs) / 12)]
        lines = (
            alt.Chart(DATA, width=360, height=200)
            .mark_line(point=True)
            .encode(
                x=alt.X(
                    "epoch:Q", axis={"values": ticks, "format": "d"}, scale={"zero": False, "nice": False}
                ),
                y=alt.Y("value:Q", title=None, scale={"zero": False}),
                color="layer:N",
                strokeDash=alt.StrokeDash("split:N", legend=None),
                tooltip=["layer:N", "split:N", "epoch:Q", alt.Tooltip("value:Q", format=".3f")],
            )
        )
        yield Figure(
            "funnel-training",
            "Funnel training",
            "The loss, and the cosine between a question's vector and its target. In the paper's recipe the "
            "target is the answer's vector. Dashed lines show the validation split.",
            lines.facet("measure:N").resolve_scale(y="independent"),
            rows,
        )
