"""`funnel-router synthesize`."""

from typing import Annotated

from typer import Argument, Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from flows.commands.launching import launching
from flows.commands.output import print_table
from flows.config_file import with_overrides
from router_core.synthesis.config import Kind, SynthesisConfig


def synthesize(
    kind: Annotated[
        Kind, Argument(help="What to write: function calls, or questions and answers about your manuals.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="The .jsonl file to write.")],
    files: Annotated[
        list[str] | None, Argument(help="For `manual`: PDF or Markdown files, or folders.")
    ] = None,
    url: Annotated[
        str | None,
        Option(help="An OpenAI-compatible API. Required, unless --set endpoint.launch=true starts vLLM."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="ID", help="The model that writes the data. Default: Gemma 3 27B.")
    ] = None,
    workspace: opt.WorkspacePath = "workspace",
    overrides: opt.Overrides = None,
) -> None:
    """Have a model write training data. A rerun continues where the last one stopped."""
    endpoint = {name: value for name, value in (("url", url), ("model", model)) if value is not None}
    values = {"kind": kind, "files": files or [], "endpoint": endpoint}
    config = SynthesisConfig.parse(with_overrides(values, overrides or []))

    with loading_libraries():
        from flows.synthesize import plan_synthesis
        from flows.synthesize import synthesize as flow

    with launching(workspace, lambda: plan_synthesis(config, out, workspace)):
        counts = flow(config, out, workspace)
    print_table(["outcome", "count"], list(counts.items()), out)
