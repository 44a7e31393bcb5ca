"""`funnel-router export`."""

from typing import Annotated

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from router_core.experts.config import Regime


def export(
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    run: Annotated[
        str | None, Option(metavar="NAME|ID", help="The run. Needed if there are several run names.")
    ] = None,
    representation: Annotated[str | None, Option(metavar="NAME", help="Such as funnel or average.")] = None,
    layer: Annotated[int | None, Option(help="The routing layer.")] = None,
    k: Annotated[int | None, Option(help="The number of clusters.")] = None,
    regime: Annotated[
        Regime | None, Option(help="Adapters above the routing layer (plugin), or on all layers.")
    ] = None,
    examples: opt.Examples = 0,
    force: opt.Force = False,
) -> None:
    """Write a study's experts as a bundle. If it trained several sets, select one with the options."""
    with loading_libraries():
        from flows.export import export as export_bundle

    export_bundle(
        out,
        workspace,
        run=run,
        representation=representation,
        layer=layer,
        k=k,
        regime=regime,
        examples=examples,
        force=force,
    )
