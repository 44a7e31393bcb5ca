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
        prefill = lines.encode(color=by_method(results, "method", rows)).properties(width=360)
        outside = [f"“{name}”" for name in ("encoder", "two_pass") if name in {r["method"] for r in rows}]
        yield Figure(
            "prefill",
            "Time to the first token",
            f"Medians for {results.rows('report_runs')[-1]['model']} on {rows[0]['engine']}. "
            "“none” uses a fixed adapter without routing. "
            + f"Routing comes before the prefill for {' and '.join(outside)}. " * bool(outside)
            + "Each time is the ratio to “none” in the same round, times the median of “none”.",
            prefill.encode(y=alt.Y("median ms:Q", title="milliseconds"))
            | prefill.encode(y=alt.Y("x no routing:Q", title="ratio to no routing", scale={"zero": False})),
            rows,
        )
    if rows := [row for row in timings if row["stage"] != "prefill"]:
        parts = lines.encode(
            y=alt.Y(
                "median ms:Q", title="milliseconds (log scale)", scale={"type": "log"}, axis={"tickCount": 4}
            ),
            color=by_method(results, "method", rows),
        )
        caption = "The time for pooling, and for the routing head that maps a vector to a cluster."
        if any(row["stage"] == "umap_centroid" for row in rows):
            caption += " The paper does that with UMAP and the nearest centroid."
        yield Figure(
            "routing-parts",
            "Time per routing step",
            caption,
            parts.properties(width=240).facet("stage:N"),
            rows,
        )
