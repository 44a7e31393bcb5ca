"""What systems, scorers and partitions are called wherever people read a run's results.

A system has one name. Its settings are shown apart from that name, and only where they differ.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from router_core.evaluation.judge import JUDGE
from router_core.evaluation.scorers import SCORERS

Row = dict[str, Any]

# By the value of the SQL column `system`.
SYSTEMS = {
    "routed": "Experts",
    "base": "Base model",
    "previous": "Previous bundle",
    "single_adapter": "One adapter",
    "multi_task_equal_compute": "Multi-task adapter at equal compute",
    "multi_task": "Multi-task adapter",
    "by_source": "One adapter per source",
    "majority": "Most common answer",
    "lookup": "Lookup without a model",
    "best_single": "Best single adapter",
    "nearest_centroid": "Nearest-centroid routing",
    "oracle": "Oracle",
    "added": "Added expert",
}
# The baselines that are one adapter, the fairest rival first.
ONE_ADAPTER = ("single_adapter", "multi_task_equal_compute", "multi_task", "best_single")
# How each setting is written in a line of text.
_SETTINGS = {"representation": "{}", "layer": "layer {}", "k": "K = {}", "reducer": "{}", "regime": "{}"}


def system_name(row: Row) -> str:
    """Such as "Experts (8)". A retrained bundle has no K of its own, and may hold one adapter."""
    system: str = row["system"]
    if system == "routed":
        return f"Experts ({row['k']})" if row["k"] else "New bundle"
    return SYSTEMS.get(system) or system[0].upper() + system[1:]  # `adopt` has "adapter NAME"


def in_sentence(system: str) -> str:
    """The same name in the middle of a sentence: "the base model", "one adapter"."""
    name = SYSTEMS[system].lower()
    return name if name.startswith("one ") else f"the {name}"


def with_system_names(rows: Sequence[Row]) -> list[Row]:
    """The rows of a table of systems, each with its name and the settings that differ."""
    return without_equal_settings([row | _named(row) for row in rows])


def system_labels(rows: Sequence[Row]) -> list[str]:
    """For an axis or a column's title, where name and settings must share a line."""
    return [", ".join([row["system"], *_setting_words(row)]) for row in with_system_names(rows)]


def without_equal_settings(rows: Sequence[Row]) -> list[Row]:
    equal = {setting for setting in _SETTINGS if not several(rows, setting)}
    return [{column: value for column, value in row.items() if column not in equal} for row in rows]


def partition_name(row: Row, with_k: bool = False) -> str:
    """Such as "funnel, layer 15"."""
    settings = {"representation": row["representation"], "layer": row["layer"]}
    return ", ".join(_setting_words(settings | {"k": row["k"] if with_k else None}))


def partition_names(rows: Sequence[Row]) -> dict[str, str]:
    """By `partition_id`, in the rows' order. K shows only where there are several."""
    with_k = several(rows, "k")
    return {row["partition_id"]: partition_name(row, with_k) for row in rows}


def measure_title(scorer: str) -> str:
    """What the mean of a scorer is called. A user's own scorer goes by its function's name."""
    return SCORERS[scorer].title if scorer in SCORERS else "judged accuracy" if scorer == JUDGE else scorer


def several(rows: Iterable[Row], column: str) -> bool:
    return len({row.get(column) for row in rows} - {None}) > 1


def _named(row: Row) -> Row:
    """The experts' K is in their name, and one adapter always adapts all blocks."""
    implied = {"routed": {"k": None}, "single_adapter": {"regime": None}}.get(row["system"], {})
    return {"system": system_name(row), **implied}


def _setting_words(row: Row) -> list[str]:
    return [form.format(row[name]) for name, form in _SETTINGS.items() if row.get(name) is not None]
