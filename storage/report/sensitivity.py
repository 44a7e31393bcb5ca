"""The settings that a run chose automatically, and its sensitivity to K, the reducer and the seed."""

from collections.abc import Iterator

import altair as alt

from storage.report.names import partition_name, several
from storage.report.parts import DATA, Figure, Table, by_method
from storage.warehouse import RunResults


def choices(results: RunResults) -> Iterator[Table]:
    if rows := results.rows("summary_choices"):
        caption = (
            "Chosen on the validation split, without topic labels. A layer is scored by how similar in "
            "content neighbouring samples are, a K by its silhouette, and a representation by the score of "
            "its routed answers."
        )
        yield Table("choices", "What the run chose", caption, rows)


def sensitivity(results: RunResults) -> Iterator[Figure | Table]:
    if not (settings := results.rows("summary_sensitivity")):
        return
    stability = "Stability is the ARI between two seeds' clusters: 1 if the seed changes nothing."
    rows = [
        row | {"line": partition_name(row), "measure": measure, "value": row[measure]}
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
                color=by_method("representation", rows),
                strokeDash=alt.StrokeDash("reducer:N", sort="descending"),
                detail="line:N",
                tooltip=["line:N", "k:O", "reducer:N", "value:Q"],
            )
        )
        caption = (
            "Means over the seeds, on the test split. Purity tends to rise with K even if the clusters are "
            f"no better. {stability}"
        )
        yield Figure("sensitivity", "Sensitivity to K", caption, lines.facet("measure:N"), rows)
    caption = (
        f"Purity is the mean over the seeds, with the lowest and highest, on the test split. {stability}"
    )
    yield Table("sensitivity-table", "K, reducers and seeds", caption, settings)
