"""A name that the last release's user docs show still exists, unless the changelog names it."""

import inspect
import json
import re
from dataclasses import fields, is_dataclass
from functools import reduce
from importlib import import_module

from released import HERE
from typer.main import get_command

from flows.cli import app
from flows.config import StudyConfig
from flows.synthesize import SynthesisConfig

NAMES = json.loads((HERE / "names.json").read_text(encoding="utf-8"))


def in_changelog(name):
    """As a whole name, in code."""
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    code = " ".join(re.findall(r"`+([^`]+)`+", changelog))
    return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", code) is not None


def assert_kept(kind, members_of):
    """`members_of` gives the names that their owner, such as a command, has today, or None if it is gone."""
    missing = []
    for owner, members in NAMES[kind].items():
        now = members_of(owner)
        gone = [re.split("[:.]", owner)[-1]] if now is None else sorted(set(members.split()) - set(now))
        missing += [(owner, name) for name in gone if not in_changelog(name)]
    assert missing == []


def test_commands_and_flags():
    group = get_command(app)

    def flags_of(name):
        command = group.get_command(group.context_class(group), name)
        return command and [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]

    assert_kept("commands", flags_of)


def dotted_keys(config):
    for key, value in config.items():
        key, value = ("sources.N", value[0]) if key == "sources" else (key, value)
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in dotted_keys(value))


def test_settings():
    configs = {
        "StudyConfig": StudyConfig.parse({"backbone": {"model": "a/b"}, "sources": [{"path": "a.jsonl"}]}),
        "SynthesisConfig": SynthesisConfig.parse({"kind": "calls", "endpoint": {"launch": True}}),
    }
    assert_kept("settings", lambda name: dotted_keys(configs[name].model_dump()))


def test_python_names():
    def members_of(name):
        module, _, path = name.partition(":")
        try:
            found = reduce(getattr, path.split("."), import_module(module))
        except (ImportError, AttributeError):
            return None
        if inspect.isclass(found):
            return [*dir(found), *(field.name for field in (fields(found) if is_dataclass(found) else ()))]
        return inspect.signature(getattr(found, "fn", found)).parameters  # a flow wraps its function

    assert_kept("python", members_of)
