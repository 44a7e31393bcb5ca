"""The small tables that commands print, and that the report and the Prefect UI show too."""

from collections.abc import Callable
from typing import NamedTuple

from storage.report.experts import ExpertNames
from storage.report.names import (
    Row,
    measure_title,
    system_labels,
    system_name,
    with_system_names,
    without_equal_settings,
)
from storage.warehouse import RunResults

_SETTING_TITLES = {"ship": "what to ship", "single_adapter rate": "one adapter's learning rate", "k": "K"}


class Summary(NamedTuple):
    title: str
    present: Callable[[list[Row]], list[Row]]
    """Turns the rows of its query into those that people read."""


def summary(results: RunResults, name: str) -> list[Row]:
    """The table of `sql/summary_<name>.sql`. Empty if the run has nothing for it."""
    rows = results.rows(f"summary_{name}")
    if rows and "cluster" in rows[0]:
        names = ExpertNames.of(results)
        rows = [row | {"cluster": names.cluster(row)} for row in rows]
    return SUMMARIES[name].present(rows)


def setting_title(setting: str) -> str:
    return _SETTING_TITLES.get(setting, setting)


def _choices(rows: list[Row]) -> list[Row]:
    for row in rows:
        k = row.pop("k")
        if row["setting"] == "ship":
            system = "routed" if row["value"] == "experts" else row["value"]
            row["value"] = system_name({"system": system, "k": k})
        row["setting"] = setting_title(row["setting"])
    return rows


def _scores(rows: list[Row]) -> list[Row]:
    any_failed = any(row["failed"] for row in rows)
    for row in rows:
        row["measure"] = measure_title(row["measure"])
        if not any_failed:
            del row["failed"]
    return with_system_names(rows)


def _languages(scores: list[Row]) -> list[Row]:
    """A row per measure and language, with a column per system."""
    rows: dict[tuple[str, str], Row] = {}
    for row, system in zip(scores, system_labels(scores), strict=True):
        measure, language = measure_title(row["scorer"]), row["language"]
        start = {"measure": measure, "language": language, "questions": row["n"] + row["failed"]}
        cells = rows.setdefault((measure, language), start)
        cells[system] = f"{row['score']:.3f}" if row["n"] else "no verdict"
    return list(rows.values())


def _coverage(rows: list[Row]) -> list[Row]:
    return [
        {
            "target accuracy": f"{row['target_accuracy']:.0%}",
            "share that it answers": f"{row['share']:.0%}",
            "their accuracy": f"{row['accuracy']:.1%}" if row["share"] else "",
        }
        for row in rows
        if row["target_accuracy"] in (0.9, 0.95, 0.99)
    ]


SUMMARIES = {
    "clusters": Summary("What each cluster holds (shares of 10% or more)", without_equal_settings),
    "partitions": Summary("Do the clusters follow topic or language? (test split)", without_equal_settings),
    "choices": Summary("What the run chose", _choices),
    "sensitivity": Summary("Over K, reducers and seeds (test split)", without_equal_settings),
    "compute": Summary("Training compute", with_system_names),
    "scorers": Summary("Scorers", list),
    "scores": Summary("Scores (test split)", _scores),
    "languages": Summary("Scores by language (test split)", _languages),
    "coverage": Summary("If unsure answers are handed over (test split)", _coverage),
    "latency": Summary("Latency", list),
}
