"""The tables that a command prints when its run has ended."""

from flows.commands.output import print_table


def print_summary(workspace: str, run_id: str, *tables: str, verdict: bool = False) -> None:
    """`tables` names queries in `storage/sql`, without their `summary_` prefix, or `languages`."""
    from storage.report.languages import TITLE, language_rows
    from storage.warehouse import SUMMARIES, run_results
    from storage.workspace import Workspace

    with run_results(Workspace.open(workspace), run_id) as results:
        for name in tables:
            rows = language_rows(results) if name == "languages" else results.rows(f"summary_{name}")
            if rows:
                cells = [[row.get(column) for column in rows[0]] for row in rows]
                print_table(list(rows[0]), cells, TITLE if name == "languages" else SUMMARIES[name])
        if verdict:
            from storage.report.verdict import verdict as compare_with_baselines

            print(*compare_with_baselines(results), sep="\n")
