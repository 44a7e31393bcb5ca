"""Commands that run a flow, say what one would do, or clear up after it."""

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.console import warnings_only
from flows.commands.orchestration import import_flows, orchestrated, summarise
from flows.commands.output import json_text, print_table
from flows.config_file import load_config, with_overrides
from router_core.synthesis.config import Kind, SynthesisConfig


def study(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
) -> None:
    """Cluster the data, train an expert a cluster, and score the experts against baselines."""
    settings = load_config(config, overrides or [])

    import_flows()
    from flows.planning.plan import plan_study

    with orchestrated(workspace, lambda: plan_study(settings, until)):
        from flows.study import study as flow

        flow(settings, workspace, until)
    summarise(settings, workspace, "choices", "partitions", "sensitivity", "scores")


def latency(
    config: opt.Config, workspace: opt.WorkspacePath = "workspace", overrides: opt.Overrides = None
) -> None:
    """Time the prefill with and without routing, and routing's parts on their own."""
    settings = load_config(config, overrides or [])

    from flows.planning.plan import plan_latency

    with orchestrated(workspace, lambda: plan_latency(settings)):
        from flows.latency import latency as flow

        flow(settings, workspace)
    summarise(settings, workspace, "latency")


def synthesize(
    kind: Annotated[Kind, Argument(help="Function calls, or questions on manuals.")],
    out: Annotated[str, Option(metavar="FILE", help="The .jsonl file to write.")],
    files: Annotated[
        list[str] | None, Argument(help="For `manual`: PDF or Markdown files, or folders.")
    ] = None,
    url: Annotated[str | None, Option(help="Of an OpenAI-compatible API.")] = None,
    model: Annotated[str | None, Option(metavar="ID", help="The model that writes.")] = None,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
) -> None:
    """Have a model write one of the paper's two synthetic sources. A rerun goes on where it stopped."""
    endpoint = {name: value for name, value in (("url", url), ("model", model)) if value is not None}
    values = {"kind": kind, "files": files or [], "endpoint": endpoint}
    config = SynthesisConfig.parse(with_overrides(values, overrides or []))

    from flows.synthesize import plan_synthesis
    from flows.synthesize import synthesize as flow

    with orchestrated(workspace, lambda: plan_synthesis(config, out, workspace)):
        counts = flow(config, out, workspace)
    print_table(["outcome", "count"], list(counts.items()), out)


def plan(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
    format: Literal["table", "json"] = "table",
) -> None:
    """Show a study's tasks, adapters, disk and cache hits, before spending them."""
    settings = load_config(config, overrides or [])

    from flows.planning.forecast import forecast

    with warnings_only():
        found = forecast(settings, workspace, until)
    if format == "json":
        print(json_text(asdict(found)))
        return
    for title, rows in (("Tasks", found.stages), ("Adapters", found.adapters)):
        if rows:
            print_table(
                list(rows[0]), [["?" if v is None else v for v in row.values()] for row in rows], title
            )
    for reason in found.unknown:
        print(f"? {reason}")


def gc(
    workspace: opt.WorkspacePath = "workspace",
    states: Annotated[bool, Option("--states", help="All hidden states too.")] = False,
    delete: Annotated[bool, Option("--delete", help="Remove it. Without this, only show it.")] = False,
) -> None:
    """Show, or remove, what no run's latest execution needs."""
    from storage.garbage import collect
    from storage.workspace import Workspace

    sizes = defaultdict(list)
    found = collect(Workspace.open(workspace), states, delete)
    for garbage in found:
        sizes[garbage.kind].append(garbage.size)
    rows = [(kind, len(own), round(sum(own) / 1e6, 1)) for kind, own in sizes.items()]
    if rows:
        print_table(["kind", "items", "MB"], rows)
    total = f"{sum(garbage.size for garbage in found) / 1e6:,.1f} MB"
    print(f"Freed {total}." if delete else f"--delete would free {total}.")
