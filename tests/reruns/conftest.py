"""A finished study, and a copy of its workspace for each test."""

import shutil

import pytest
from studies import small_config

from flows.config import StudyConfig
from flows.study import study


@pytest.fixture(scope="session")
def first(run_once, tiny):
    def build(folder):
        study(StudyConfig.parse(small_config(folder, tiny("llama"))), str(folder / "workspace"))

    return run_once("first", build) / "workspace"


@pytest.fixture
def workspace(first, tmp_path):
    return shutil.copytree(first, tmp_path / "workspace")


@pytest.fixture
def config(tmp_path, tiny):
    return small_config(tmp_path, tiny("llama"))
