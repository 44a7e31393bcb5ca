"""`funnel-router config`."""

from typing import Annotated

import yaml
from typer import Option

from flows.commands import options as opt
from flows.config import recorded_config


def config(
    workspace: opt.WorkspacePath = "workspace",
    run: Annotated[
        str | None, Option(metavar="NAME|ID", help="The run. Needed if there are several run names.")
    ] = None,
) -> None:
    """Print every setting of a run as YAML, with the defaults and the automatic choices filled in."""
    from storage.runs import find_study
    from storage.workspace import Workspace

    resolved = recorded_config(find_study(Workspace.open(workspace), run).run["config"]).resolve()
    values = resolved.model_dump(mode="json", exclude={"backbone": {"chat_format"}})
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")
