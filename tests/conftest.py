import logging
import os
import secrets
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

_HOME = tempfile.TemporaryDirectory()
for _name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[_name]
os.environ.update(
    PREFECT_HOME=_HOME.name,
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads, and test processes would fight over cores
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this keeps Ray on loopback
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(),
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one process."""
    for item in items:
        costly = [name for name in ("trained", "shared") if name in item.fixturenames]
        item.add_marker(pytest.mark.xdist_group(costly[0] if costly else item.path.stem))


def pytest_unconfigure():
    _HOME.cleanup()


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's scorer adds its folder to the path, where it could hide a later test's file."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(autouse=True)
def own_log_level():
    """A command or a flow turns on INFO for good, and a later test would find those lines in its log."""
    logging.getLogger("router_core").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by family."""
    from tiny import save_model

    return cache(lambda family: save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def prefect_api():
    """The URL of one loopback Prefect server for all tests."""
    from prefect.settings import PREFECT_API_URL

    from flows.runtime.server import prefect_server

    with prefect_server():
        yield PREFECT_API_URL.value()


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FUNNEL_ROUTER_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are not here; FUNNEL_ROUTER_DATA names their folder")
    return folder


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Gives its stdout, or raises `InputError`."""
    from flows.cli import app

    def run(*arguments):
        capsys.readouterr()
        app([str(argument) for argument in arguments], standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny, prefect_api):
    """The workspace of a study with every representation and both regimes, scored as it is served."""
    from studies import served_config

    from flows.config import StudyConfig
    from flows.study import study

    workspace = tmp_path_factory.mktemp("trained")
    study(StudyConfig.parse(served_config(tiny)), str(workspace))
    return workspace


@pytest.fixture(scope="session")
def bundle(trained, tmp_path_factory):
    """The folder of one of that study's bundles. Tests that change it take a copy."""
    from flows.export import export

    @cache
    def exported(representation="funnel", regime="plugin"):
        out = tmp_path_factory.mktemp("bundle")
        export(out, str(trained), representation=representation, regime=regime)
        return out

    return exported


@pytest.fixture(scope="session")
def shared(tmp_path_factory, tiny, prefect_api):
    """A folder with the `workspace` and the `bundle` of a `train` run with the default recipe."""
    from studies import shared_config

    from flows.config import TrainConfig
    from flows.train import train

    folder = tmp_path_factory.mktemp("shared")
    train(TrainConfig.parse(shared_config(tiny)), str(folder / "bundle"), str(folder / "workspace"))
    return folder


@pytest.fixture(scope="session")
def base_fallback(shared, tmp_path_factory, tiny):
    """The same, but its fallback is the base model, which does not have the trunk."""
    from studies import shared_config

    from flows.config import TrainConfig
    from flows.train import train

    folder, config = shutil.copytree(shared, tmp_path_factory.mktemp("base") / "copy"), shared_config(tiny)
    config["routing"]["fallback"] = "base"
    train(TrainConfig.parse(config), str(folder / "bundle"), str(folder / "workspace"))
    return folder
