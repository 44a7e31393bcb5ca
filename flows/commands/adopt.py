"""`funnel-router adopt`."""

from typing import Annotated, Any

from typer import Option

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.launching import import_flows, launching, run_name, with_scorer
from flows.commands.summary import print_summary
from flows.config_file import train_config


@reads_data
def adopt(
    files: opt.DataFiles,
    model: opt.BaseModel,
    adapter: Annotated[
        list[str],
        Option(metavar="[NAME=]FOLDER", help="A PEFT adapter's folder or Hub id. Give one per adapter."),
    ],
    out: opt.Out,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
    scorer: opt.Scorer = None,
    force: opt.Force = False,
    **reading: Any,
) -> None:
    """Make a bundle from existing adapters, routed by how well each answers your data."""
    config = train_config(
        files, model, with_scorer(overrides, scorer), name=run_name("adopt", out), **reading
    )

    import_flows()
    from flows.adopt import adopt as flow
    from flows.adopt import plan_adoption

    with launching(workspace, lambda: plan_adoption(config, adapter, out, workspace, force)):
        run_id = flow(config, adapter, out, workspace, force)
    print_summary(workspace, run_id, "choices", "scores", verdict=True)
