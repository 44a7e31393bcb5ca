"""Commands that run a flow, say what one would do, or clear up after it."""

import gc as collector
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.console import quiet_prefect, warnings_only
from flows.commands.looking import fetch
from flows.commands.output import json_text, print_table
from flows.config import StudyConfig
from flows.config_file import load_config, train_config, with_overrides
from router_core.synthesis.config import Kind, SynthesisConfig


def demo(
    workspace: opt.WorkspacePath = "workspace",
    out: Annotated[str | None, Option(metavar="BUNDLE", help="Default: `bundle` in the workspace.")] = None,
    overrides: opt.Overrides = None,
) -> None:
    """Run a small study on built-in, model-written data. Needs no key, server or GPU."""
    config = load_config("demo", overrides or [])
    _train(config, out or ("bundle" if "://" in workspace else str(Path(workspace) / "bundle")), workspace, 0)
    _summarise(config, workspace, "clusters", "partitions", "scores")


def study(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
) -> None:
    """Cluster the data, train an expert a cluster, and score the experts against baselines."""
    settings = load_config(config, overrides or [])

    _import_flows()
    from flows.preflight import plan_study

    with _orchestrated(workspace, lambda: plan_study(settings, until)):
        from flows.study import study as flow

        flow(settings, workspace, until)
    _summarise(settings, workspace, "partitions", "scores")


def train(
    files: Annotated[list[str], Argument(help="Data files; each is a source.")],
    model: Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a local folder.")],
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    examples: opt.Examples = 0,
    column: opt.Columns = None,
    answer_as: opt.AnswerAs = None,
    encoding: opt.Encoding = None,
    delimiter: opt.Delimiter = None,
    quoted: opt.Quoted = None,
    reader: opt.Reader = None,
) -> None:
    """From data files to a bundle, with a verdict on whether routing beats one adapter."""
    reading = opt.source_options(column, answer_as, encoding, delimiter, quoted, reader)
    name = f"train-{Path(out).resolve().name}"
    config = train_config(files, model, overrides or [], name=name, **reading)
    _train(config, out, workspace, examples)

    from storage.report.verdict import verdict
    from storage.warehouse import RunResults, connect
    from storage.workspace import Workspace

    _summarise(config, workspace, "scores")
    with connect(Workspace.open(workspace)) as database:
        print(*verdict(RunResults(database, config.name), config.seed), sep="\n")


def latency(
    config: opt.Config, workspace: opt.WorkspacePath = "workspace", overrides: opt.Overrides = None
) -> None:
    """Time the prefill with and without routing, and routing's parts on their own."""
    settings = load_config(config, overrides or [])

    from flows.preflight import plan_latency

    with _orchestrated(workspace, lambda: plan_latency(settings)):
        from flows.latency import latency as flow

        flow(settings, workspace)
    _summarise(settings, workspace, "latency")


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

    with _orchestrated(workspace, lambda: plan_synthesis(config, out, workspace)):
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

    from flows.forecast import forecast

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


def _train(config: StudyConfig, out: str, workspace: str, examples: int) -> None:
    _import_flows()
    from flows.preflight import check_training, plan_study

    check_training(config, out, workspace)
    with _orchestrated(workspace, lambda: plan_study(config, None)):
        from flows.train import train as flow

        flow(config, out, workspace, examples)


def _import_flows() -> None:
    """The libraries make millions of lasting objects, and the collector would walk them over and over."""
    collector.disable()
    try:
        import_module("flows.train")
    finally:
        collector.freeze()
        collector.enable()


@contextmanager
def _orchestrated(workspace: str, check: Callable[[], object]) -> Iterator[None]:
    """A flow checks its input itself; checking here too names a fault before a server has started."""
    from storage.workspace import Workspace

    Workspace.at(workspace)
    with warnings_only():
        check()

    from flows.server import prefect_server

    quiet_prefect()
    with prefect_server():
        yield


def _summarise(config: StudyConfig, workspace: str, *names: str) -> None:
    from storage.warehouse import SUMMARIES, read_sql

    for name in names:
        columns, rows = fetch(workspace, read_sql(f"summary_{name}"), [config.name])
        if rows:
            print_table(columns, rows, SUMMARIES[name])
