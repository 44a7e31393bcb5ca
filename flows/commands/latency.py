"""`funnel-router latency`."""

from flows.commands import options as opt
from flows.commands.launching import import_flows, launching
from flows.commands.summary import print_summary
from flows.config_file import load_config


def latency(
    config: opt.Config, workspace: opt.WorkspacePath = "workspace", overrides: opt.Overrides = None
) -> None:
    """Measure the time to the first token, with and without routing."""
    settings = load_config(config, overrides or [])

    import_flows()
    from flows.latency import latency as flow
    from flows.latency import plan_latency

    with launching(workspace, lambda: plan_latency(settings)):
        run_id = flow(settings, workspace)
    print_summary(workspace, run_id, "latency")
