"""`funnel-router study`."""

from flows.commands import options as opt
from flows.commands.launching import import_flows, launching
from flows.commands.summary import print_summary
from flows.config_file import load_config


def study(
    config: opt.Config,
    workspace: opt.WorkspacePath = "workspace",
    until: opt.StopAt = None,
    overrides: opt.Overrides = None,
) -> None:
    """Cluster the data, train one expert per cluster, and score the experts against baselines."""
    settings = load_config(config, overrides or [])

    import_flows()
    from flows.planning.plan import plan_study

    with launching(workspace, lambda: plan_study(settings, until)):
        from flows.study import study as flow

        run_id = flow(settings, workspace, until)
    print_summary(workspace, run_id, "choices", "partitions", "sensitivity", "scorers", "scores")
