"""The names that the report and the printed verdict give to systems, scorers and partitions."""

from collections.abc import Iterable, Sequence
from typing import Any

from router_core.evaluation.scorers import SCORERS

Row = dict[str, Any]

RIVALS = {
    "base": "the base model",
    "previous": "the previous bundle",
    "single_adapter": "one adapter on all blocks",
    "multi_task_equal_compute": "one adapter at equal compute",
    "multi_task": "one adapter at one expert's compute",
    "by_source": "one adapter per source",
    "majority": "the most common answer",
    "best_single": "the best single adapter",
    "nearest_centroid": "nearest-centroid routing",
    "oracle": "the oracle",
}
# The systems that can stand for "one adapter", the fairest first.
ONE_ADAPTER = ("single_adapter", "multi_task_equal_compute", "multi_task", "best_single")


def measure_title(scorer: str) -> str:
    """What the mean of a scorer is called. A user's own scorer goes by its function's name."""
    return SCORERS[scorer].title if scorer in SCORERS else "judged accuracy" if scorer == "judge" else scorer


def partition_name(row: Row, with_k: bool = False) -> str:
    """Such as `funnel L15`."""
    layer = None if row["layer"] is None else f"L{row['layer']}"
    return " ".join(
        filter(None, [row["representation"], layer, f"k{row['k']}" if with_k and row["k"] else None])
    )


def partition_names(rows: Sequence[Row]) -> dict[str, str]:
    """By `partition_id`, in the rows' order. K shows only where there are several."""
    with_k = several(rows, "k")
    return {row["partition_id"]: partition_name(row, with_k) for row in rows}


def several(rows: Iterable[Row], column: str) -> bool:
    return len({row[column] for row in rows} - {None}) > 1
