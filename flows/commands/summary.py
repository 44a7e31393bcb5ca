"""The tables that a command prints when its run has ended."""

from flows.commands.output import print_table, printable


def print_summary(workspace: str, run_id: str, *tables: str, verdict: bool = False) -> None:
    """`tables` names queries in `storage/sql`, without their `summary_` prefix, or `languages`.

    The run's notes and its recommendation come last.
    """
    from storage.report.languages import TITLE, language_rows
    from storage.report.recommendation import recommendation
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
        if closing := [*(note["text"] for note in results.notes), *recommendation(results)]:
            print("", *map(printable, closing), sep="\n")
