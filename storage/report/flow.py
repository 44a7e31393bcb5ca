"""How each source's rows flow into clusters, layer by layer (the paper's Figures 7 to 9)."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import altair as alt

from storage.report.experts import ExpertNames
from storage.report.names import Row, several
from storage.report.parts import DATA, OTHER, Figure, label_colours, palette
from storage.warehouse import RunResults

_HEIGHT, _GAP, _LABEL, _NAME_WIDTH = 340, 7, 11, 180  # pixels
# A ribbon's control points: (x offset, 0 = at its origin or 1 = at its target).
_CURVE = ((0, 0), (0.3, 0), (0.7, 1), (1, 1))


def source_flow(results: RunResults) -> Iterator[Figure]:
    moves = results.rows("report_flow")
    sources = sorted({move["source"] for move in moves})
    names, colours = ExpertNames.of(results), label_colours(results, "source")
    scale = palette({source: colours.get(source, colours[OTHER]) for source in sources}, sources)
    groups = defaultdict(list)
    for move in moves if len(sources) > 1 or several(moves, "layer") else ():
        groups[move["representation"], move["k"]].append(move)
    for (representation, k), own in groups.items():
        layers = sorted({move["layer"] for move in own})
        columns = ["source", *(f"layer {layer}" for layer in layers)]
        rows = lay_out(own, sources, layers)
        titles = {(1 + layers.index(m["layer"]), f"c{m['cluster']}"): names.cluster(m) for m in own}
        for node in (row for row in rows if "label" in row):
            node["label"] = titles.get((node["x"], node["label"]), node["label"])
        room = 40 + _NAME_WIDTH * any(map(names.is_shipped, own))  # for the last column's labels
        x = alt.X(
            "x:Q",
            title=None,
            scale={"domain": [0, len(layers)], "nice": False},
            axis={
                "values": list(range(len(columns))),
                "labelExpr": f"{columns}[datum.value]",
                "grid": False,
                "domain": False,
                "ticks": False,
                "labelFlush": False,
                "labelPadding": 8,
            },
        )
        bottom = max(row["end"] for row in rows)
        y = alt.Y("start:Q", axis=None, scale={"domain": [0, bottom], "reverse": True, "nice": False})
        base = alt.Chart(DATA, width=min(820, 300 * len(layers)), height=round(bottom)).encode(x=x, y=y)
        nodes = base.transform_filter("isValid(datum.label)")
        labels = nodes.transform_filter(f"datum.end - datum.start + {_GAP} >= {_LABEL}").encode(
            y="middle:Q", text="label:N"
        )
        chart = alt.layer(
            base.transform_filter("isValid(datum.ribbon)")
            .mark_area(interpolate="basis", opacity=0.6)
            .encode(
                y2="end:Q",
                detail="ribbon:N",
                color=alt.Color("source:N", scale=scale, legend={"offset": room}),
                tooltip=["source:N", "rows:Q"],
            ),
            nodes.mark_rule(strokeWidth=6, color="#333").encode(y2="end:Q", tooltip=["label:N", "rows:Q"]),
            labels.transform_filter("datum.x == 0").mark_text(align="right", dx=-7, limit=140),
            labels.transform_filter("datum.x > 0").mark_text(align="left", dx=6, limit=_NAME_WIDTH),
        )
        caption = (
            "Training rows, coloured by source. Each layer is clustered separately, so cluster numbers "
            "do not correspond between layers."
        )
        yield Figure(
            f"flow-{representation}-k{k}",
            f"Flow of sources into clusters: {representation}, K = {k}",
            caption,
            chart,
            rows,
        )


def lay_out(moves: list[Row], sources: list[str], layers: list[int]) -> list[Row]:
    """Compute nodes and ribbons in pixels. A cluster is placed near its rows' origins, to limit crossings."""
    total = sum(move["n"] for move in moves if move["layer"] == layers[0])
    scale, rows = _HEIGHT / total, []

    def stack(x: int, sizes: dict[str, int]) -> dict[str, float]:
        tops, top = {}, 0.0
        for label, size in sizes.items():
            tops[label], end = top, top + size * scale
            rows.append(
                {"x": x, "label": label, "rows": size, "start": top, "middle": (top + end) / 2, "end": end}
            )
            top = end + _GAP
        return tops

    left: dict[str, float] = {}
    for x, layer in enumerate(layers):
        ribbons = {}
        for move in (move for move in moves if move["layer"] == layer):
            before = f"c{move['before']}" if x else move["source"]
            ribbons[before, f"c{move['cluster']}", move["source"]] = move["n"]
        left = left or stack(
            0, {name: sum(n for key, n in ribbons.items() if key[0] == name) for name in sources}
        )
        sizes: Counter[str] = Counter()
        weighted_origin: dict[str, float] = defaultdict(float)
        for (origin, target, _), n in ribbons.items():
            sizes[target] += n
            weighted_origin[target] += n * left[origin]
        right = stack(
            x + 1,
            {
                name: sizes[name]
                for name in sorted(sizes, key=lambda name: weighted_origin[name] / sizes[name])
            },
        )

        leaving, arriving = dict(left), dict(right)
        for origin, target, source in sorted(ribbons, key=lambda key: (left[key[0]], right[key[1]], key[2])):
            n, ribbon = ribbons[origin, target, source], len(rows)
            for along, up in _CURVE:
                top = arriving[target] if up else leaving[origin]
                rows.append(
                    {
                        "x": x + along,
                        "ribbon": ribbon,
                        "source": source,
                        "rows": n,
                        "start": top,
                        "end": top + n * scale,
                    }
                )
            leaving[origin] += n * scale
            arriving[target] += n * scale
        left = right
    return rows
