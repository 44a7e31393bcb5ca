"""A 2D map of the samples that shows their text on hover."""

from collections.abc import Iterator

import altair as alt

from storage.report.experts import ExpertNames
from storage.report.names import partition_names
from storage.report.parts import DATA, NONE, OTHER, Figure, cluster_colours, label_colours
from storage.warehouse import RunResults

_LABELS = ("language", "topic", "source")


def sample_map(results: RunResults, with_questions: bool) -> Iterator[Figure]:
    if not (points := results.rows("report_points")):
        return
    names, texts = partition_names(points), results.rows("report_texts")
    numbers = {text.pop("sample_id"): number for number, text in enumerate(texts)}
    if not with_questions:
        texts = [{label: text[label] for label in _LABELS} for text in texts]
    # The colour of each value, by label, and of each cluster, by partition
    legends: dict[str, dict[str, str]] = {}
    for label in _LABELS:
        colours = label_colours(results, label)
        for number, text in enumerate(texts):
            text[label] = text[label] or NONE
            text |= {"n": number, f"by_{label}": text[label] if text[label] in colours else OTHER}
        present = {text[f"by_{label}"] for text in texts}
        legends[label] = {value: colour for value, colour in colours.items() if value in present}
    experts, by_number = ExpertNames.of(results), cluster_colours(results)
    for p in sorted(points, key=lambda point: point["cluster"]):
        legend = legends.setdefault(names[p["partition_id"]], {})
        legend[experts.cluster(p)] = by_number[p["cluster"] % len(by_number)]
    rows = [
        {
            "p": names[p["partition_id"]],
            "n": numbers[p["sample_id"]],
            "x": p["x"],
            "y": p["y"],
            "by_cluster": experts.cluster(p),
        }
        for p in points
    ]
    options = list(names.values())
    shipped = [names[p["partition_id"]] for p in points if experts.is_shipped(p)]
    favoured = shipped or [name for name in options if name.startswith("funnel")] or options
    partition = alt.param(
        "partition", favoured[len(favoured) // 2], alt.binding_select(options=options, name="Partition ")
    )
    colour = alt.param(
        "colour", "cluster", alt.binding_radio(options=["cluster", *_LABELS], name="Colour by ")
    )
    scales = alt.param("scales", {key: [[*own], [*own.values()]] for key, own in legends.items()})
    shown = "scales[colour == 'cluster' ? partition : colour]"
    # Vega-Lite takes an expression for each colour of a range, but not for the whole range.
    scale = {
        "domain": {"expr": f"{shown}[0]"},
        "range": [{"expr": f"{shown}[1][{n}]"} for n in range(max(map(len, legends.values())))],
    }
    chart = (
        alt.Chart(DATA, width=720, height=520, autosize={"type": "pad", "resize": True})
        .add_params(partition, colour, scales)
        .transform_filter("datum.p == partition")
        .transform_lookup("n", alt.LookupData(alt.NamedData("texts"), "n", sorted(texts[0].keys() - {"n"})))
        .transform_calculate(label="datum['by_' + colour]")
        .mark_circle(size=42, opacity=0.8)
        .encode(
            x=alt.X("x:Q", axis=None, scale={"zero": False}),
            y=alt.Y("y:Q", axis=None, scale={"zero": False}),
            color=alt.Color("label:N", title=None, scale=scale),
            tooltip=[
                *(["question:N"] if with_questions else []),
                alt.Tooltip("by_cluster:N", title="cluster"),
                *(f"{label}:N" for label in _LABELS),
            ],
        )
    )
    caption = (
        f"A t-SNE map of {len(texts):,} samples, computed from the space that was clustered. Nearby points "
        "are similar, but longer distances are not meaningful."
    )
    yield Figure("map", "Map of the samples", caption, chart, rows, {"texts": texts})
