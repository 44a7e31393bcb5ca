"""The `funnel-router` command. Results go to stdout, and progress to stderr."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from router_core.errors import EngineError, InputError, TasksFailed
from router_core.loggers import set_up_logging

# By task. Each is the function of that name in `flows/commands/<name>.py`.
COMMANDS = {
    "Make a bundle": ["demo", "inspect", "plan", "train", "adopt"],
    "Use a bundle": ["serve", "generate", "route", "describe", "evaluate", "convert"],
    "Update a bundle": ["add-expert", "edit", "compare"],
    "Run a study": ["study", "export", "latency", "synthesize", "agreement"],
    "Read results and free disk space": ["config", "report", "sql", "gc"],
}


def spelling(parameter: TyperArgument | TyperOption) -> str:
    """An argument or a flag as a user types it, such as `FILE...` or `--port N`."""
    kind = parameter.type_descriptor
    choices = "|".join(map(str, kind.choices or ()))
    if isinstance(parameter, TyperArgument):
        name = (parameter.metavar or choices or parameter.name.upper()).removesuffix("...")
        name += "" if parameter.nargs == 1 else "..."
        return name if parameter.required else f"[{name}]"
    flag = parameter.opts[0]
    if parameter.is_flag:
        return f"--[no-]{flag.removeprefix('--')}" if parameter.secondary_opts else flag
    value = "N" if kind.annotation in (int, float) else flag.rpartition("-")[2].upper()
    return f"{flag} {parameter.metavar or choices or value}"


def explanation(parameter: TyperArgument | TyperOption) -> str:
    """Its help text, followed by its default if it has one."""
    sentences = [parameter.help or ""]
    if parameter.default is not None and parameter.default is not False:
        sentences.append(f"Default: {'on' if parameter.default is True else parameter.default}.")
    if parameter.envvar:
        sentences.append(f"Also read from {parameter.envvar}.")
    return " ".join(sentences)


class Command(TyperCommand):
    """A command whose `--help` shows what to type, and no Python types."""

    @property
    def parameters(self) -> list[TyperArgument | TyperOption]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument | TyperOption)]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [spelling(p) for p in self.parameters if isinstance(p, TyperArgument)]
        required = [spelling(p) for p in self.parameters if isinstance(p, TyperOption) and p.required]
        return [*arguments, *required, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.parameters:
            kind = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
            rows = sections.setdefault(parameter.rich_help_panel or kind, [])
            rows.append((spelling(parameter), explanation(parameter)))
        _write_sections(formatter, sections)


class _CommandsByTask(TyperGroup):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND", "[--help]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            task: [(name, self.commands[name].help or "") for name in names]
            for task, names in COMMANDS.items()
        }
        _write_sections(formatter, sections)


def _write_sections(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


app = typer.Typer(
    cls=_CommandsByTask,
    help="Turn question/answer data into routed LoRA topic experts on one base model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 110},
)
for names in COMMANDS.values():
    for name in names:
        function = name.replace("-", "_")
        app.command(cls=Command)(getattr(import_module(f"flows.commands.{function}"), function))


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
