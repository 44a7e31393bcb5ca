"""How well each system answers in each language."""

from storage.report.names import Row
from storage.warehouse import RunResults

TITLE = "Scores by language (test split)"


def language_rows(results: RunResults) -> list[Row]:
    """A row per scorer and language, with a column per system. Empty if there is only one language."""
    rows: dict[tuple[str, str], Row] = {}
    for row in results.rows("report_languages"):
        start = {"scorer": row["scorer"], "language": row["language"], "questions": row["n"] + row["failed"]}
        cells = rows.setdefault((row["scorer"], row["language"]), start)
        cells[row["name"]] = f"{row['score']:.3f}" if row["n"] else "no verdict"
    return list(rows.values())
