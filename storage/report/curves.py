"""The report's training curves for each Funnel."""

import math
from collections.abc import Iterator

import altair as alt

from storage.report.parts import DATA, Figure
from storage.warehouse import RunResults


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
