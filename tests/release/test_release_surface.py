"""What a program written against a release relies on is still there. Anything may be added."""

import subprocess
import sys
from dataclasses import fields
from itertools import chain, product
from pathlib import Path

import pytest
import yaml
from released import HERE, columns_of, commands, resolve, shape_of, signature_of, with_setting

import router_core
from flows.config_file import load_config
from router_core import InputError


@pytest.fixture
def surface(release):
    return release.read("surface")


def parameter_faults(then, parameter):
    if parameter is None:
        yield "is gone"
        return
    now = shape_of(parameter)
    if now["required"] and not then["required"]:
        yield "is now required"
    if now["takes_value"] != then["takes_value"]:
        yield "changed whether it takes a value"
    if then["repeatable"] and not now["repeatable"]:
        yield "cannot be repeated"
    yield from (f"no longer reads {name}" for name in then["env"] if name not in now["env"])


def values_of(then):
    return then.get("choices") or [then.get("example")]


def command_lines(then):
    """The shortest one, then one for each value of each argument and flag."""
    required = [[flag, values_of(old)[0]] for flag, old in then["flags"].items() if old["required"]]
    flags, firsts = list(chain(*required)), [values_of(old)[0] for old in then["arguments"]]
    yield [value for value, old in zip(firsts, then["arguments"], strict=True) if old["required"]] + flags
    for values in product(*map(values_of, then["arguments"])):
        yield [*values, *flags]
    for flag, old in then["flags"].items():
        for value in values_of(old):
            yield [*firsts, *flags, flag, *([value] if old["takes_value"] else [])]


def command_faults(then, command):
    if command is None:
        yield "is gone"
        return
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option"]
    flags = {flag: p for p in options for flag in (*p.opts, *p.secondary_opts)}
    # A caller never writes an argument's name, so only its position counts.
    pairs = [(old["name"], old, dict(enumerate(arguments)).get(i)) for i, old in enumerate(then["arguments"])]
    pairs += [(flag, old, flags.get(flag)) for flag, old in then["flags"].items()]
    for name, old, parameter in pairs:
        yield from (f"{name} {fault}" for fault in parameter_faults(old, parameter))
    for line in command_lines(then):
        try:
            command.make_context(command.name, list(line))  # parses, and runs nothing
        except Exception as error:
            yield f"refuses {line}: {error}"


def test_commands_take_their_arguments_and_flags(surface):
    now = commands()
    faults = [
        f"{name} {fault}"
        for name, then in surface["commands"].items()
        for fault in command_faults(then, now.get(name))
    ]
    assert faults == []


def test_config_keys_take_their_values(surface):
    def parses(kind, bases, key, value):
        for base in bases:
            try:
                resolve(kind).parse(with_setting(base, key, value))
            except InputError:
                continue
            return True
        return False

    for kind, then in surface["config"].items():
        settings = [(key, value) for key, values in then["keys"].items() for value in values]
        assert [setting for setting in settings if not parses(kind, then["bases"], *setting)] == []
        assert not parses(kind, then["bases"], "no_such_key", 1)  # or parsing would prove nothing


def test_an_alias_works_in_a_file_and_as_an_override(surface, tmp_path):
    (base,) = surface["config"]["flows.config:StudyConfig"]["bases"]
    file = tmp_path / "config.yaml"

    def load(values, *overrides):
        file.write_text(yaml.safe_dump(values))
        return load_config(file, overrides)

    for alias, key in surface["config_aliases"].items():
        assert load(base | {alias: 3}) == load(base, f"{alias}=3") == load(base | {key: 3}) != load(base)


def test_presets_load(surface):
    assert [load_config(name).name for name in surface["presets"]] == surface["presets"]


def test_views_have_their_columns_and_types(surface, unpacked, cli):
    Path("workspace/results.duckdb").unlink()
    cli("sql", "SELECT 1")  # today's code writes today's views
    for view, then in surface["sql"].items():
        now = columns_of(view)
        assert {name: now.get(name) for name in then} == then, view


def signature_faults(then, signature):
    now = signature.parameters
    kinds = {parameter.kind.name for parameter in now.values()}
    for position, old in enumerate(then):
        name, new = old["name"], now.get(old["name"])
        if old["kind"].startswith("VAR"):
            if old["kind"] not in kinds:
                yield f"{name} is gone"
        elif new is None:
            yield f"{name} is gone"
        elif new.kind.name not in (old["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {new.kind.name}"
        elif old["kind"] != "KEYWORD_ONLY" and list(now).index(name) != position:
            yield f"{name} has moved"
    required = {old["name"] for old in then if old["required"]}
    for name, new in now.items():
        if new.default is new.empty and not new.kind.name.startswith("VAR") and name not in required:
            yield f"{name} is now required"


def test_functions_take_their_arguments(surface):
    faults = [
        f"{name}: {fault}"
        for name, then in surface["python"]["signatures"].items()
        for fault in signature_faults(then, signature_of(resolve(name)))
    ]
    assert faults == []


def test_classes_have_their_fields(surface):
    """The fields of what `add_expert` returns are checked where it is called."""
    then = surface["python"]
    assert set(then["router_core"]) <= set(router_core.__all__)
    assert all(getattr(router_core, name) for name in then["router_core"])
    assert all(resolve(name) for name in then["attributes"])
    for name in then["fields"].keys() & then["router_core"]:
        assert set(then["fields"][name]) <= {field.name for field in fields(getattr(router_core, name))}


def test_deployments_keep_their_names_and_entry_points(surface):
    listed = yaml.safe_load((HERE.parents[1] / "prefect.yaml").read_text())["deployments"]
    now = {(resolve(deployment["entrypoint"]).name, deployment["name"]) for deployment in listed}
    for then in surface["deployments"]:
        assert resolve(then["entrypoint"]).name == then["flow"]  # a Prefect server has stored this path
        assert (then["flow"], then["name"]) in now


def test_modules_run_as_programs(surface):
    for module, flags in surface["modules"].items():
        command = [sys.executable, "-m", module, "--help"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
        assert [flag for flag in flags if flag not in usage] == []
