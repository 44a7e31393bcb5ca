"""What a report is made of, and the colours that its parts share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import altair as alt

from storage.report.names import ONE_ADAPTER, SYSTEMS, Row
from storage.warehouse import RunResults

OTHER, NONE = "(other)", "(none)"
DATA = alt.NamedData("rows")

# Control characters, overrides of the writing direction, and halves of surrogate pairs
_HIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
_COLOURS = (
    "#4c78a8",
    "#f58518",
    "#e45756",
    "#54a24b",
    "#b279a2",
    "#72b7b2",
    "#eeca3b",
    "#9d755d",
    "#ff9da6",
    "#2f2f6f",
    "#a4d96c",
)
_MORE_COLOURS = ("#666666", "#b5179e", "#006d5b", "#8b0000", "#9ecae9", "#7a7a00", "#ffbf79")
_METHODS = ("average", "attention", "funnel", "encoder", "two_pass", "none")
_STYLE = {
    "font": "sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontWeight": "normal", "gridColor": "#eee", "labelLimit": 260},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelLimit": 260, "title": None},
    "legend": {"labelFontSize": 11, "labelLimit": 220},
}


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    rows: list[Row]


@dataclass(frozen=True)
class Figure:
    name: str
    """The name of its anchor in the page, and of its SVG file."""
    title: str
    caption: str
    chart: Any
    """An Altair chart of `DATA`."""
    rows: list[Row]
    lookups: Mapping[str, list[Row]] | None = None

    def spec(self) -> dict[str, Any]:
        """The Vega-Lite spec. Users' text appears only as data, never as a field name or an expression."""
        datasets = {"rows": self.rows, **(self.lookups or {})}
        return self.chart.to_dict(validate=False) | {"config": _STYLE, "datasets": datasets}


def visible(text: str) -> str:
    """With escapes such as \\u202e in place of the characters that would vanish or reorder the text."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)


def label_colours(results: RunResults, kind: str) -> dict[str, str]:
    """A language, format, topic or source has the same colour in every figure of a run.

    Only the most common ones have a colour. The rest are shown as `OTHER`.
    """
    labels = [row["label"] for row in results.rows("report_labels", kind)]
    return dict(zip(labels, _COLOURS, strict=False)) | {OTHER: "#aaa", NONE: "#ddd"}


def cluster_colours(results: RunResults) -> list[str]:
    """By a cluster's number. Those of one adapter are left out, as it is drawn beside the experts."""
    methods = method_colours(results)
    taken = {methods.get(SYSTEMS[system]) for system in ONE_ADAPTER}
    return [colour for colour in (*_COLOURS, *_MORE_COLOURS) if colour not in taken]


def palette(colours: Mapping[str, str], present: Iterable[str]) -> alt.Scale:
    wanted = set(present)
    shown = {label: colour for label, colour in colours.items() if label in wanted}
    return alt.Scale(domain=[*shown], range=[*shown.values()])


def method_name(representation_or_system: str) -> str:
    return SYSTEMS.get(representation_or_system, representation_or_system)


def method_colours(results: RunResults) -> dict[str, str]:
    """A representation or a baseline has the same colour in every figure of a run."""
    methods = {method_name(row["method"]) for row in results.rows("report_methods")}
    order = [*_METHODS, *sorted(methods - set(_METHODS))]
    return dict(zip(order, cycle((*_COLOURS, *_MORE_COLOURS)), strict=False))


def by_method(results: RunResults, field: str, rows: Iterable[Row]) -> alt.Color:
    scale = palette(method_colours(results), (row[field] for row in rows))
    return alt.Color(f"{field}:N", title=None, scale=scale)
