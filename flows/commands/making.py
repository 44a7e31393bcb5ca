"""Commands that go from data to a bundle."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flows.commands import options as opt
from flows.commands.orchestration import import_flows, orchestrated, summarise
from flows.commands.reading import reads_data
from flows.config import StudyConfig
from flows.config_file import load_config, train_config
from router_core.bundle.folder import Bundle


def demo(
    workspace: opt.WorkspacePath = "workspace",
    out: Annotated[str | None, Option(metavar="BUNDLE", help="Default: `bundle` in the workspace.")] = None,
    overrides: opt.Overrides = None,
) -> None:
    """Run a small study on built-in, model-written data. Needs no key, server or GPU."""
    config = load_config("demo", overrides or [])
    _train(config, out or ("bundle" if "://" in workspace else str(Path(workspace) / "bundle")), workspace, 0)
    summarise(config, workspace, "clusters", "partitions", "scores")


@reads_data
def train(
    files: opt.DataFiles,
    model: opt.BaseModel,
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    examples: opt.Examples = 0,
    **reading: Any,
) -> None:
    """From data files to a bundle, with a verdict on whether routing beats one adapter."""
    config = train_config(files, model, overrides or [], name=_run_name("train", out), **reading)
    _train(config, out, workspace, examples)
    _conclude(config, workspace)


@reads_data
def adopt(
    files: opt.DataFiles,
    model: opt.BaseModel,
    adapter: Annotated[
        list[str], Option(metavar="[NAME=]FOLDER", help="A PEFT adapter's folder or Hub id; repeat it.")
    ],
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    **reading: Any,
) -> None:
    """Make a bundle of adapters that you have, routed by how well each answers your data."""
    settings = ["representations=[funnel, average]", *(overrides or [])]
    config = train_config(files, model, settings, name=_run_name("adopt", out), **reading)

    import_flows()
    from flows.adopt import adopt as flow
    from flows.adopt import plan_adoption

    with orchestrated(workspace, lambda: plan_adoption(config, adapter, out, workspace)):
        flow(config, adapter, out, workspace)
    _conclude(config, workspace)


@reads_data
def add_expert(
    bundle: opt.BundlePath,
    files: opt.DataFiles,
    out: opt.Out,
    name: Annotated[str | None, Option(help="Default: its commonest topic or endpoint, or its file.")] = None,
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="Take this PEFT adapter, and train none.")
    ] = None,
    model: opt.BaseCopy = None,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    **reading: Any,
) -> None:
    """Add an expert for new data to a bundle, and count the old prompts that change expert."""
    opened = Bundle.open(bundle)
    base = model or opened.manifest.base.model
    config = train_config(files, base, overrides or [], name=_run_name("add", out), **reading)

    import_flows()
    from flows.extend import add_expert as flow
    from flows.extend import plan_addition

    with orchestrated(workspace, lambda: plan_addition(config, opened, out, workspace, adapter)):
        added = flow(config, bundle, out, workspace, name, adapter)
    summarise(config, workspace, "scores")
    moved = ", ".join(f"{count} from {expert}" for expert, count in added.moved.items())
    print(f"The expert {added.expert} gets {added.reached} of the {added.new_prompts} new test prompts.")
    print(
        f"Of {added.old_prompts} old test prompts, {sum(added.moved.values())} change expert"
        + (f": {moved}." if moved else ".")
    )


def _run_name(command: str, out: str) -> str:
    return f"{command}-{Path(out).resolve().name}"


def _train(config: StudyConfig, out: str, workspace: str, examples: int) -> None:
    import_flows()
    from flows.planning.plan import check_training, plan_study
    from flows.train import train as flow

    check_training(config, out, workspace)
    with orchestrated(workspace, lambda: plan_study(config, None)):
        flow(config, out, workspace, examples)


def _conclude(config: StudyConfig, workspace: str) -> None:
    from storage.report.verdict import verdict
    from storage.warehouse import RunResults, connect
    from storage.workspace import Workspace

    summarise(config, workspace, "choices", "scores")
    with connect(Workspace.open(workspace)) as database:
        print(*verdict(RunResults(database, config.name), config.seed), sep="\n")
