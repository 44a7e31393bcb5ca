"""`--help` shows what to type, and nothing of Typer's own notation."""

import re

import pytest
from typer.main import get_command

from flows.cli import COMMANDS, app

GROUP = get_command(app)


def test_the_commands_are_listed_by_task(cli):
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", cli("--help"), re.MULTILINE)
    listed = {task: re.findall(r"^  (\S+)", rows, re.MULTILINE) for task, rows in sections}
    assert listed == COMMANDS
    assert sorted(name for names in listed.values() for name in names) == sorted(GROUP.commands)


@pytest.mark.parametrize("name", GROUP.commands)
def test_each_flag_is_explained_without_noise(cli, name):
    text = cli(name, "--help")
    assert re.findall(r"<\w[^>]*>|\{\S*\}|\[default|\[required|None|x>=|\.{4}| / --no-", text) == []
    for parameter in GROUP.commands[name].params:
        assert parameter.help, parameter.name
        assert parameter.param_type_name == "argument" or parameter.opts[0] in text.replace("[no-]", "")


def test_usage_values_and_defaults(cli):
    train, serve = (" ".join(cli(name, "--help").split()) for name in ("train", "serve"))
    assert "train FILE... --out BUNDLE [OPTIONS]" in train and "--[no-]unwrap Whether" in train
    assert "--engine transformers|vllm " in serve and re.search(r"--port N [^-]* Default: 8000\.", serve)
