"""What a run's experts and clusters are called, and which set of experts the report shows in detail."""

from dataclasses import dataclass
from typing import Self

from storage.report.names import Row, partition_name, system_name
from storage.warehouse import RunResults


@dataclass(frozen=True)
class ExpertNames:
    """An expert has the name that it has in the run's bundle. Any other goes by its id, such as "c1"."""

    by_id: dict[str, str]
    shipped: list[Row]
    """The partition whose clusters are the bundle's experts, if there is one."""

    @classmethod
    def of(cls, results: RunResults) -> Self:
        by_id = results.written.get("experts") or {}
        return cls(by_id, results.rows("report_routed_partitions") if "c0" in by_id else [])

    def expert(self, expert_id: str) -> str:
        return self.by_id.get(expert_id) or expert_id

    def is_shipped(self, partition: Row) -> bool:
        return {column: partition[column] for column in ("representation", "layer", "k")} in self.shipped

    def cluster(self, row: Row) -> str:
        """`row` has a partition's columns, and the number of its `cluster`."""
        expert_id = f"c{row['cluster']}"
        return self.expert(expert_id) if self.is_shipped(row) else expert_id


def best_of(candidates: list[Row]) -> Row:
    """Among `best_routed`, which has one set of experts per regime."""
    return max(candidates, key=lambda system: (system["accuracy"] or 0.0, system["anything"] or 0.0))


def which_experts(candidates: list[Row]) -> list[str]:
    """A caption's sentence about `best_of`, if the run has several sets."""
    if (count := sum(system["among"] for system in candidates)) < 2:
        return []
    best = best_of(candidates)
    return [
        f"Of the {count} sets of experts, this is the one with the best test score: "
        f"{system_name(best)} with {partition_name(best)}, in the {best['regime']} regime."
    ]
