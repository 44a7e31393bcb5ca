"""The data that a run read, and what it left out."""

from collections.abc import Iterator

from storage.report.parts import Table
from storage.warehouse import RunResults


def data_tables(results: RunResults) -> Iterator[Table]:
    if rows := results.rows("report_sources"):
        yield Table("sources", "Sources", "Each source's rows, and where their topics come from.", rows)
    if rows := results.rows("report_omissions"):
        yield Table(
            "omissions", "Skipped and truncated rows", "The SQL view “omissions” lists each one.", rows
        )
    if rows := results.rows("report_failures"):
        yield Table(
            "failures",
            "Failed requests",
            "A rerun retries rejected and unanswered requests. To retry the others, set retry_failed.",
            rows,
        )
