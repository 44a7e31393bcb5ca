"""What a report is made of, and the colours that its parts share."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import altair as alt

from storage.report.names import SYSTEMS, Row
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


def commonest(counts: Counter[str]) -> list[str]:
    """The most common labels, as many as there are colours."""
    return [label for label, _ in counts.most_common() if label != NONE][: len(_COLOURS)]


def palette(labels: Sequence[str], present: Iterable[str] = ()) -> alt.Scale:
    """Greys for `OTHER` and `NONE`, if those are present."""
    greys = {label: grey for label, grey in ((OTHER, "#aaa"), (NONE, "#ddd")) if label in set(present)}
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(labels))]
    return alt.Scale(domain=[*labels, *greys], range=[*colours, *greys.values()])


def method_name(representation_or_system: str) -> str:
    return SYSTEMS.get(representation_or_system, representation_or_system)


def by_method(results: RunResults, field: str, rows: Iterable[Row]) -> alt.Color:
    """A representation or a baseline has the same colour in every figure of a run."""
    present = {row[field] for row in rows}
    methods = {method_name(row["method"]) for row in results.rows("report_methods")}
    order = [*_METHODS, *sorted(methods - set(_METHODS))]
    colours = cycle((*_COLOURS, *_MORE_COLOURS))
    shown = {name: colour for name, colour in zip(order, colours, strict=False) if name in present}
    return alt.Color(f"{field}:N", title=None, scale=alt.Scale(domain=[*shown], range=[*shown.values()]))
