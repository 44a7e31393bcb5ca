"""The `funnel-router` command. Results go to stdout, and progress to stderr."""

import atexit
import gc
import io
import sys

import typer

from flows.commands import bundles, looking, making, running
from flows.commands.console import set_up_logging
from router_core.errors import EngineError, InputError, TasksFailed

app = typer.Typer(
    help="Turn question/answer data into routed LoRA topic experts on one base model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    *(making.demo, looking.inspect, making.train),
    *(bundles.route, bundles.evaluate, bundles.serve, making.add_expert, making.adopt),
    *(running.plan, running.study, looking.report, looking.sql, bundles.export),
    *(running.latency, running.synthesize, looking.agreement, running.gc),
):
    app.command()(command)


def main() -> None:
    set_up_logging()
    atexit.register(gc.freeze)  # a last collection through torch and transformers takes seconds
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding)
    try:
        app()
    except (InputError, EngineError, TasksFailed) as error:
        sys.exit(f"Error: {error}")
