"""`funnel-router gc`."""

from collections import defaultdict
from typing import Annotated

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.output import print_table, printable


def gc(
    workspace: opt.WorkspacePath = "workspace",
    states: Annotated[
        bool, Option("--states", help="Include all hidden states. They are recomputed when needed.")
    ] = False,
    delete: Annotated[
        bool, Option("--delete", help="Delete the files. Without this, only list them.")
    ] = False,
) -> None:
    """List or delete cached files that only older runs needed."""
    with loading_libraries():
        from storage.garbage import collect
        from storage.workspace import Workspace

    space, sizes = Workspace.open(workspace), defaultdict(list)
    found = collect(space, states, delete)
    for garbage in found:
        print(f"{garbage.size / 1e6:10,.1f} MB  {printable(space.location(garbage.name))}")
        sizes[garbage.kind].append(garbage.size)
    rows = [(kind, len(own), round(sum(own) / 1e6, 1)) for kind, own in sizes.items()]
    if rows:
        print_table(["kind", "items", "MB"], rows)
    total = f"{sum(garbage.size for garbage in found) / 1e6:,.1f} MB"
    print(f"Freed {total}." if delete else f"--delete would free {total}.")
