"""The `funnel-router` command. Results go to stdout, and progress to stderr."""

import atexit
import gc
import io
import sys
from importlib import import_module

import typer

from flows.commands.console import set_up_logging
from router_core.errors import EngineError, InputError, TasksFailed

app = typer.Typer(
    help="Turn question/answer data into routed LoRA topic experts on one base model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
# Each is the function of that name in `flows/commands/<name>.py`.
_COMMANDS = {
    "Make a bundle": "demo inspect train add_expert adopt",
    "Work with its experts": "describe edit",
    "Use a bundle": "route evaluate compare serve",
    "Run a study": "plan study report sql export latency agreement",
    "Other": "synthesize gc",
}
for panel, names in _COMMANDS.items():
    for name in names.split():
        app.command(rich_help_panel=panel)(getattr(import_module(f"flows.commands.{name}"), name))


def main() -> None:
    set_up_logging()
    atexit.register(gc.freeze)  # or a final garbage collection would take seconds
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding)
    try:
        app()
    except (InputError, EngineError, TasksFailed) as error:
        sys.exit(f"Error: {error}")
