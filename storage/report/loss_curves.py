"""The loss curves of one set of experts, with their trunk, and of the one adapter that they must beat."""

from collections.abc import Iterator

import altair as alt

from storage.report.experts import ExpertNames, best_of, which_experts
from storage.report.names import ONE_ADAPTER, SYSTEMS, Row
from storage.report.parts import DATA, Figure, cluster_colours, method_colours, palette
from storage.report.verdict import best_routed
from storage.warehouse import RunResults

_SYSTEM = ("system", "partition_id", "layer", "regime", "k")
_LOWEST = 1e-4  # a log scale has no place for a loss of 0


def loss_curves(results: RunResults) -> Iterator[Figure]:
    """Nothing for the adapters of earlier releases, which have no curves."""
    if not (adapters := results.rows("report_adapters")):
        return
    candidates, names, by_number = best_routed(results), ExpertNames.of(results), cluster_colours(results)
    caption = [
        "The loss per answer token. A training point is the mean since the point before it. Each expert has "
        "its own rows, so its loss is not comparable with that of another adapter."
    ]
    experts = _one_set(adapters, best_of(candidates) if candidates else None)
    trunk, others = ([a for a in experts if (a["expert"] == "trunk") == wanted] for wanted in (True, False))
    lines = [a | {"name": _trunk_name(names), "colour": "#222"} for a in trunk]
    for place, adapter in enumerate(others[: len(by_number)]):
        expert_id = adapter["expert"]
        number = int(expert_id[1:]) if expert_id[1:].isdigit() else place
        name = SYSTEMS["added"] if adapter["system"] == "added" else names.expert(expert_id)
        lines.append(adapter | {"name": name, "colour": by_number[number % len(by_number)]})
    if any(adapter["start"] for adapter in others):
        caption.append("The branches continue from the trunk's last step.")
    if len(others) > len(by_number):
        caption.append(f"Only the first {len(by_number)} of {len(others)} experts are shown.")
    caption += which_experts(candidates) if experts else []

    rows = _points(results, lines)
    if single := _one_adapter(adapters, experts):
        name = SYSTEMS[single["system"]]
        lines.append(single | {"name": name, "colour": method_colours(results).get(name, "#888")})
        rows += _points(results, lines[-1:])
    if rows:
        caption.append("The SQL view “adapter_curves” has every adapter's curves.")
        chart = _chart(rows, {line["name"]: line["colour"] for line in lines})
        yield Figure("adapter-training", "Adapter training", " ".join(caption), chart, rows)


def _one_set(adapters: list[Row], best: Row | None) -> list[Row]:
    """The best set of experts. A run that stopped early has no best, and shows its first."""
    experts = [a for a in adapters if a["system"] in ("routed", "retrained", "added")]
    if not experts:
        return []
    wanted = best if best and best["partition_id"] else experts[0]
    return [a for a in experts if all(a[column] == wanted[column] for column in _SYSTEM)]


def _one_adapter(adapters: list[Row], experts: list[Row]) -> Row | None:
    """The fairest rival, in the variant that is most like the experts."""
    like = experts[0] if experts else {}
    return min(
        (adapter for adapter in adapters if adapter["system"] in ONE_ADAPTER),
        key=lambda a: (
            ONE_ADAPTER.index(a["system"]),
            *(a[c] != like.get(c) for c in ("k", "regime", "layer")),
        ),
        default=None,
    )


def _trunk_name(names: ExpertNames) -> str:
    return f"{names.expert('trunk')} (trunk)" if "trunk" in names.by_id else "trunk"


def _points(results: RunResults, lines: list[Row]) -> list[Row]:
    """`lines` are adapters of one system."""
    if not (by_id := {line["expert"]: line for line in lines}):
        return []
    rows = results.rows("report_adapter_curves", *(lines[0][column] for column in _SYSTEM), [*by_id])
    for row in rows:
        line = by_id[row.pop("expert")]
        row |= {"adapter": line["name"], "step": line["start"] + row["step"], "branch": line["start"] > 0}
    return rows


def _chart(rows: list[Row], colours: dict[str, str]) -> alt.ConcatChart:
    """A branch is short beside its trunk, so the branches also get panels of their own."""
    base = (
        alt.Chart(DATA, width=360, height=190)
        .transform_calculate(shown=f"max(datum.loss, {_LOWEST})")
        .encode(
            x=alt.X(
                "step:Q",
                axis={"tickCount": 6, "labelExpr": "datum.value % 1 ? '' : datum.label"},
                scale={"zero": False, "nice": False},
            ),
            y=alt.Y("shown:Q", title="loss (log scale)", scale={"type": "log", "nice": False}),
            color=alt.Color(
                "adapter:N", title=None, scale=palette(colours, (row["adapter"] for row in rows))
            ),
            tooltip=["adapter:N", "split:N", "step:Q", "loss:Q"],
        )
    )
    panels = []
    for only, suffix in (("true", ""), ("datum.branch", ": branches only")):
        splits = {row["split"] for row in rows if row["branch"] or not suffix}
        for split, title, size in (("train", "Training", 8), ("validation", "Validation", 40)):
            if split in splits:
                panel = base.transform_filter(f"datum.split == '{split}' && {only}")
                panels.append(
                    panel.mark_line(point={"size": size}, strokeWidth=1.5).properties(title=title + suffix)
                )
    return alt.concat(*panels, columns=2).resolve_scale(color="shared")
