"""The settings that a run chose automatically, and its sensitivity to K, the reducer and the seed."""

from collections.abc import Iterator

import altair as alt

from storage.report.names import partition_name, several
from storage.report.parts import DATA, Figure, Table, by_method
from storage.warehouse import RunResults

_SCORED_BY = {
    "layer": "A layer is scored by how similar in content neighbouring samples are.",
    "k": "A K is scored by its silhouette.",
    "representation": "A representation is scored by its routed answers.",
}
_BY_ANSWERS = "An adapter or a set of experts is scored by its answers."


def choices(results: RunResults) -> Iterator[Table]:
    if rows := results.rows("summary_choices"):
        scores = dict.fromkeys(_SCORED_BY.get(row["setting"], _BY_ANSWERS) for row in rows)
        caption = " ".join(["Chosen on the validation split, without topic labels.", *scores])
        yield Table("choices", "What the run chose", caption, rows)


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
    yield Table("sensitivity-table", "K, reducers and seeds", caption, settings)
