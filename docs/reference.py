"""Write docs/reference.md from the commands' help texts and the settings' docstrings: `make reference`."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer.core import TyperArgument, TyperOption
from typer.main import get_command

from flows.cli import COMMANDS, Command, app, explanation, spelling
from flows.commands.data_options import FLAGS
from flows.config import StudyConfig, TrainConfig
from router_core.data.source import SourceConfig
from router_core.endpoint.config import EndpointConfig
from router_core.settings import Settings
from router_core.synthesis.config import SynthesisConfig

PAGE = Path(__file__).with_suffix(".md")
COMMON = [
    "backbone.model",
    "backbone.max_tokens",
    "backbone.max_answer_tokens",
    "backbone.quantization",
    "partition.k",
    "experts.total_steps",
    "experts.learning_rate",
    "experts.rank",
    "scorer",
    "seed",
    "compute.workers",
]
INTRODUCTION = """# Reference

`make reference` generates this page from the code. It lists the [common settings](#common-settings), the
[commands](#commands), and the settings [for a source](#sources) and [for tuning](#tuning-settings).

Give a setting in a YAML config, or with `--set` and a YAML value: `--set 'partition.k=[4,8]'`.
Where a list is expected, one value works too."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "|" + "---|" * len(header), *others])


def settings_of(config: type[Settings], prefix: str = "") -> dict[str, FieldInfo]:
    """By dotted key."""
    found = {}
    for name, field in config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            found |= settings_of(field.annotation, f"{prefix}{name}.")
        elif not (field.description or "").startswith("Not a setting"):
            found[prefix + name] = field
    return found


def literal(value: Any) -> str:
    """As it is written in YAML."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float):
        return f"{value:.3g}" if value % 1 else str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for part in get_args(annotation) for value in choices(part)]


def settings_table(settings: dict[str, FieldInfo]) -> str:
    rows = []
    for key, field in settings.items():
        meaning = " ".join((field.description or "").split())
        if any(f"`{value}`" not in meaning for value in choices(field.annotation)):
            meaning += f" Values: {', '.join(f'`{value}`' for value in choices(field.annotation))}."
        default = (
            None if field.is_required() else field.get_default(call_default_factory=True, validated_data={})
        )
        if default not in (None, "", [], {}) and not re.search("Default:|default is", meaning):
            meaning += f" Default: `{literal(default)}`."
        rows.append((f"`{key}`", meaning))
    return table(["Setting", "Meaning"], rows)


def flags_list(parameters: Iterable[TyperArgument | TyperOption]) -> str:
    return "\n".join(f"- `{spelling(p)}`: {explanation(p)}" for p in parameters)


def commands() -> list[str]:
    """An argument that several commands share is explained once."""
    group: Any = get_command(app)
    found: dict[str, Command] = {name: group.commands[name] for names in COMMANDS.values() for name in names}

    def identity(parameter: TyperArgument | TyperOption) -> tuple[str, str]:
        return spelling(parameter), explanation(parameter)

    uses = Counter(identity(p) for command in found.values() for p in command.parameters)
    shared = {
        identity(p): p for command in found.values() for p in command.parameters if uses[identity(p)] > 1
    }
    reading = {key: p for key, p in shared.items() if p.rich_help_panel == "Reading the data"}
    parts = ["## Commands"]
    for name, command in found.items():
        usage = " ".join(["funnel-router", name, *command.collect_usage_pieces(None)[:-1]])
        own = [p for p in command.parameters if identity(p) not in shared]
        optional = [p for p in command.parameters if isinstance(p, TyperOption) and not p.required]
        also = [f"`{p.opts[0]}`" for p in optional if identity(p) in shared.keys() - reading.keys()]
        also += ["the flags for reading data"] if any(identity(p) in reading for p in optional) else []
        parts += [f"### {name}", f"`{usage}`", " ".join((command.help or "").split())]
        parts += [flags_list(own)] if own else []
        parts += [f"Shared flags: {', '.join(also)}."] if also else []
    others = sorted((p for key, p in shared.items() if key not in reading), key=spelling)
    return [
        *parts,
        "### Shared arguments and flags",
        flags_list(others),
        "### Flags for reading data",
        flags_list(reading.values()),
    ]


def presets() -> str:
    """The settings whose default depends on the command or on `experts.recipe`."""
    least = {"backbone": {"model": "any"}, "sources": [{"path": "any.csv"}]}
    columns = {
        "`study`": StudyConfig.parse(least),
        "`train`": TrainConfig.parse(least),
        "`study` with `experts.recipe: independent`": StudyConfig.parse(
            least | {"experts": {"recipe": "independent"}}
        ),
    }
    resolved = [config.resolve() for config in columns.values()]
    rows = {key: [attrgetter(key)(config) for config in resolved] for key in settings_of(StudyConfig)}
    differing = [
        [f"`{key}`", *map(literal, values)]
        for key, values in rows.items()
        if key != "experts.recipe" and any(value != values[0] for value in values)
    ]
    return table(["Setting", *columns], differing)


def reference() -> str:
    settings = settings_of(StudyConfig)
    common = {key: settings.pop(key) for key in COMMON}
    endpoint = settings_of(EndpointConfig)
    sections: dict[str, dict[str, FieldInfo]] = {}
    for key, field in settings.items():
        section, _, name = key.rpartition(".")
        if section not in ("judge", "tagger") or name not in endpoint:
            sections.setdefault(section or "The run", {})[key] = field
    synthesis = {key: field for key, field in settings_of(SynthesisConfig).items() if "." not in key}
    parts = [
        INTRODUCTION,
        "## Common settings",
        settings_table(common),
        *commands(),
        "## Sources",
        "An entry of `sources` has these keys, such as `sources.0.limit`. Each [flag for reading data]"
        "(#flags-for-reading-data) is a key too, with `_` for `-`.",
        settings_table({key: own for key, own in settings_of(SourceConfig).items() if key not in FLAGS}),
        "## Tuning settings",
        "Most runs need none of these. The tables give a study's defaults, from which two presets differ:",
        presets(),
        *(part for name, fields in sections.items() for part in (f"### {name}", settings_table(fields))),
        "### Calling another model",
        "These are the keys of `judge`, of `tagger`, and of the `endpoint` of `synthesize`.",
        settings_table(endpoint),
        "### Synthetic data",
        "`synthesize` takes these, and the sections `endpoint` and `vllm`.",
        settings_table(synthesis),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
