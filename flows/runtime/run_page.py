"""A run's results as artifacts, on its page in the Prefect UI."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact

from flows.runtime import markdown
from flows.runtime.flow import complete_as
from flows.runtime.form_words import for_its_reader
from flows.runtime.report_links import link_report
from router_core.bundle.manifest import read_manifest
from storage.report.recommendation import recommendation
from storage.report.summaries import SUMMARIES, summary
from storage.report.verdict import verdict
from storage.runs import RecordedRun
from storage.warehouse import run_results
from storage.workspace import Workspace

_STOPPED = "The run was cancelled or stopped. Its finished work is kept, so run it again for the rest."
_TABLES = {"study": ("scores", "partitions"), "latency": ("latency", "partitions")}


@dataclass(frozen=True)
class _Findings:
    advice: list[str] = field(default_factory=list)
    comparisons: list[str] = field(default_factory=list)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


def refusals(recorded: RecordedRun) -> list[str]:
    """Why the run kept the old bundle, if it did."""
    return [note["text"] for note in recorded.notes if note["kind"] == "refused"]


def show_run(recorded: RecordedRun, workspace: Workspace, report: str | None) -> None:
    """`report` is the path or URL of the run's own report."""
    run, found = recorded.run, _findings(recorded, workspace)
    notes = [note["text"] for note in recorded.notes]
    error = _STOPPED if run["state"] == "interrupted" else run["error"]
    headline = next(filter(None, [error, *refusals(recorded), *found.advice, *notes]), None)
    if headline := headline and for_its_reader(headline):
        complete_as(headline)
    for name, rows in found.tables.items():
        # The V1 UI renders a cell as Markdown.
        cells = [{k: markdown.text(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
        create_table_artifact(cells, key=f"funnel-router-{name}", description=SUMMARIES[name].title)

    link = link_report(workspace, run["run_id"]) if report else None
    if link:
        get_run_logger().info("Open the report at %s", link)
    sections = {
        f"The run {'failed' if run['state'] == 'failed' else 'was interrupted'}": [error or ""],
        "Decisions and notes": notes,
        "What to do": found.advice,
    }
    page = [
        *([f"**[Open this run's report]({link})**"] if link else []),
        *(block for title, lines in sections.items() for block in _section(title, lines)),
        *(f"### {SUMMARIES[name].title}\n\n{markdown.table(rows)}" for name, rows in found.tables.items()),
        *_section("Against the baselines", found.comparisons),
        "### Files",
        *_files(recorded, report),
    ]
    description = markdown.text(headline or "The results of this run, and its report.")
    create_markdown_artifact("\n\n".join(page), key="funnel-router-result", description=description)


def _findings(recorded: RecordedRun, workspace: Workspace) -> _Findings:
    run = recorded.run
    if run["flow"] not in _TABLES:
        return _Findings()
    with run_results(workspace, run["run_id"]) as results:
        tables = {name: rows for name in _TABLES[run["flow"]] if (rows := summary(results, name))}
        if run["flow"] == "latency":  # the scores under its name are those of an earlier study
            return _Findings(tables=tables)
        return _Findings(recommendation(results), list(verdict(results)), tables)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"### {title}", *(markdown.text(for_its_reader(line)) for line in lines)] if any(lines) else []


def _files(recorded: RecordedRun, report: str | None) -> Iterator[str]:
    run = recorded.run
    if run["bundle"] and run["state"] == "completed":
        yield f"Bundle{' (not replaced)' if refusals(recorded) else ''}: {markdown.code(run['bundle'])}"
        experts = read_manifest(Path(run["bundle"])).experts
        yield f"Its experts: {', '.join(markdown.code(expert.name) for expert in experts)}"
    if report:
        yield f"Report: {markdown.code(report)}"
    yield f"Run id: {markdown.code(run['run_id'])}"
