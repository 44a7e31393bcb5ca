"""The tables that a command prints when its run has ended."""

from flows.commands.output import print_table, printable


def print_summary(workspace: str, run_id: str, *tables: str, verdict: bool = False) -> None:
    """`tables` are keys of `SUMMARIES`. The run's notes and its recommendation come last."""
    from storage.report.recommendation import recommendation
    from storage.report.summaries import SUMMARIES, summary
    from storage.report.verdict import verdict as compare_with_baselines
    from storage.warehouse import run_results
    from storage.workspace import Workspace

    with run_results(Workspace.open(workspace), run_id) as results:
        for name in tables:
            if rows := summary(results, name):
                cells = [[row.get(column) for column in rows[0]] for row in rows]
                print_table(list(rows[0]), cells, SUMMARIES[name].title)
        if verdict:
            print(*compare_with_baselines(results), sep="\n")
        if closing := [*(note["text"] for note in results.notes), *recommendation(results)]:
            print("", *map(printable, closing), sep="\n")
