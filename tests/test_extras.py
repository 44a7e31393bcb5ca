import subprocess
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
EXTRAS = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]


@pytest.mark.operations
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_resolves(extra):
    """This needs a package index."""
    command = [find_uv_bin(), "pip", "compile", PROJECT, f"--extra={extra}", "--python-platform=linux"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
