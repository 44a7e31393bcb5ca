"""`funnel-router add-expert`."""

from typing import Annotated, Any

from typer import Option

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.launching import import_flows, launching, run_name, with_scorer
from flows.commands.summary import print_summary
from flows.config_file import train_config
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate_source
from router_core.bundle.local_models import model_location


@reads_data
def add_expert(
    bundle: opt.BundlePath,
    files: opt.DataFiles,
    out: opt.Out,
    name: Annotated[
        str | None,
        Option(help="The expert's name. Default: the data's most common topic, or the file's name."),
    ] = None,
    adapter: Annotated[
        str | None, Option(metavar="FOLDER", help="Use this PEFT adapter instead of training one.")
    ] = None,
    model: opt.BaseCopy = None,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    scorer: opt.Scorer = None,
    force: opt.Force = False,
    **reading: Any,
) -> None:
    """Add an expert for new data to a bundle. It reports how many old prompts move to the new expert."""
    opened = Bundle.open(locate_source(bundle, out))
    base = model or model_location(opened.manifest.base.model)
    config = train_config(files, base, with_scorer(overrides, scorer), name=run_name("add", out), **reading)

    import_flows()
    from flows.extend import add_expert as flow
    from flows.extend import plan_addition

    with launching(workspace, lambda: plan_addition(config, opened, out, workspace, adapter, force)):
        added = flow(config, bundle, out, workspace, name, adapter, force)
    print_summary(workspace, added.run_id, "scores")
    print(added.comparison)
    moved = ", ".join(f"{count} from {expert}" for expert, count in added.moved.items())
    print(f"The expert {added.expert} gets {added.reached} of the {added.new_prompts} new test prompts.")
    print(
        f"Of {added.old_prompts} old test prompts, {sum(added.moved.values())} change expert"
        + (f": {moved}." if moved else ".")
    )
