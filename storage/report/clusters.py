"""Report figures on what the clusters contain (the paper's Figures 3, 4, 10 and 11, and Table 3)."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import altair as alt

from storage.report.names import Row, partition_names, several
from storage.report.parts import DATA, OTHER, Figure, Table, by_method, commonest, palette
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
    names, mixes = partition_names(clusters), results.rows("report_mix")
    for kind in ("language", "format"):
        if several(mix := [row for row in mixes if row["kind"] == kind], "label") or kind == "language":
            yield _purity_with_mix(kind, clusters, mix, names)

    columns = {f"c{cluster}": None for cluster in range(max(row["k"] for row in clusters))}
    table: dict[str, Row] = {key: {"partition": name, **columns} for key, name in names.items()}
    for row in clusters:
        table[row["partition_id"]][f"c{row['cluster']}"] = (
            f"{row['topic']}\n{row['purity']:.2f} / {row['languages']}"
        )
    caption = (
        "Each cell shows a cluster's most common topic, then its purity / its number of languages. "
        "Measured on the training split."
    )
    yield Table("purity-table", "Topic, purity and languages", caption, list(table.values()))


def _purity_with_mix(kind: str, clusters: list[Row], mix: list[Row], names: dict[str, str]) -> Figure:
    totals: Counter[str] = Counter()
    for row in mix:
        totals[row["label"]] += row["n"]
    labels = commonest(totals)
    counts: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for row in mix:
        label = row["label"] if row["label"] in labels else OTHER
        counts[row["partition_id"], row["cluster"]][label] += row["n"]
    rows = [
        {
            "partition": names[c["partition_id"]],
            "number": c["cluster"],
            "cluster": f"c{c['cluster']} {c['topic']}",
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
                "cluster:N", title=None, sort=alt.EncodingSortField("number", "min"), axis={"labelLimit": 140}
            ),
            color=alt.Color("label:N", title=kind, scale=palette(labels, [row["label"] for row in rows])),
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
