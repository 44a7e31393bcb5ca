"""Report figures on routing latency (the paper's Figures 6 and 12)."""

from collections.abc import Iterator

import altair as alt

from storage.report.parts import DATA, Figure, by_method
from storage.warehouse import RunResults


def latency(results: RunResults) -> Iterator[Figure]:
    timings = results.rows("summary_latency")
    lines = (
        alt.Chart(DATA, height=220)
        .mark_line(point=True)
        .encode(
            x=alt.X("tokens:O", title="prompt tokens", axis={"labelAngle": 0}),
            tooltip=["method:N", "tokens:O", "median ms:Q"],
        )
    )
    if rows := [row for row in timings if row["stage"] == "prefill"]:
        prefill = lines.encode(color=by_method("method", rows)).properties(width=360)
        yield Figure(
            "prefill",
            "Time to the first token",
            f"Medians for {results.rows('report_runs')[-1]['model']} on {rows[0]['engine']}. "
            "“none” uses a fixed adapter without routing. “encoder” and “two_pass” route before the "
            "prefill, and the other methods route inside it.",
            prefill.encode(y=alt.Y("median ms:Q", title="milliseconds"))
            | prefill.encode(y=alt.Y("x no routing:Q", title="ratio to no routing", scale={"zero": False})),
            rows,
        )
    if rows := [row for row in timings if row["stage"] != "prefill"]:
        parts = lines.encode(
            y=alt.Y(
                "median ms:Q", title="milliseconds (log scale)", scale={"type": "log"}, axis={"tickCount": 4}
            ),
            color=by_method("method", rows),
        )
        caption = (
            "The time for pooling, and for the two ways to map a vector to a cluster: UMAP with the nearest "
            "centroid, and the routing head that serving uses."
        )
        yield Figure(
            "routing-parts",
            "Time per routing step",
            caption,
            parts.properties(width=240).facet("stage:N"),
            rows,
        )
