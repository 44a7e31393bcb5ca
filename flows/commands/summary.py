"""The tables that a command prints when its run has ended."""

from flows.commands.output import print_table


def print_summary(workspace: str, run_id: str, *tables: str, verdict: bool = False) -> None:
    """`tables` names queries in `storage/sql`, without their `summary_` prefix."""
    from storage.warehouse import SUMMARIES, run_results
    from storage.workspace import Workspace

    with run_results(Workspace.open(workspace), run_id) as results:
        for name in tables:
            if rows := results.rows(f"summary_{name}"):
                print_table(list(rows[0]), [list(row.values()) for row in rows], SUMMARIES[name])
        if verdict:
            from storage.report.verdict import verdict as compare_with_baselines

            print(*compare_with_baselines(results), sep="\n")
