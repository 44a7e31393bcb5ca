import gc
import logging
import os
import secrets
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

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


_SHARED = Path(__file__).parents[2] / "shared"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_run") and "prefect_api" not in item.fixturenames:
            item.fixturenames.insert(0, "prefect_api")
        if item.get_closest_marker("real_run"):  # so that only one process starts a Prefect server
            item.add_marker(pytest.mark.xdist_group("prefect"))
        elif _shares_a_local_fixture(item):  # so that only one process builds it
            item.add_marker(pytest.mark.xdist_group(item.cls.__name__ if item.cls else item.path.stem))


def _shares_a_local_fixture(item):
    used = (definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values())
    return any(fixture.scope in ("class", "module") for fixture in used)


def pytest_collection_finish():
    gc.freeze()  # each model that is loaded starts a collection, which would scan all the libraries


def _is_real(item):
    return any(map(item.get_closest_marker, ("real_run", "operations")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """This covers the fixtures too, so tests that share a module's study must agree on the marker."""
    # Importing the flows takes 10 seconds, which a few tests of a reader should not pay.
    may_run_flows = "flows.runtime.flow" in sys.modules or {"tiny", "cli"} & set(item.fixturenames)
    if _is_real(item) or not may_run_flows:
        return (yield)
    from direct import direct_runs

    with direct_runs():
        return (yield)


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
def once(tmp_path_factory):
    """`once(name, build)` gives a folder that `build(folder)` has filled, for all test processes to read."""
    own = tmp_path_factory.getbasetemp()
    common = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "once"
    common.mkdir(exist_ok=True)

    def built(name, build):
        folder, done = common / name, common / f"{name}.done"
        with FileLock(common / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return built


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(once):
    """Writing a bundle notes there where its local model is, and all test processes share bundles."""
    os.environ["XDG_DATA_HOME"] = str(once("user_data", lambda folder: None))


@pytest.fixture(scope="session")
def run_once(once, tmp_path_factory):
    """Like `once`, for a `build` that runs flows. Each process gets a copy, because readers write too."""
    from direct import direct_runs

    from storage.warehouse import publish
    from storage.workspace import Workspace

    def copied(name, build):
        def build_and_publish(folder):
            with direct_runs():
                build(folder)
            for marker in folder.glob("**/workspace.json"):
                if not marker.with_name("results.duckdb").exists():
                    publish(Workspace.open(str(marker.parent)))

        original = once(name, build_and_publish)
        copy = shutil.copytree(original, tmp_path_factory.mktemp(name), dirs_exist_ok=True)
        for record in copy.glob("**/runs/*/*.json"):  # a run records where its bundle is
            record.write_bytes(record.read_bytes().replace(bytes(original), bytes(copy)))
        return copy

    return copied


@pytest.fixture(scope="session")
def tiny(once):
    """The folder of a tiny random model, by family."""
    from tiny import save_model

    return cache(lambda family: str(once(family, lambda folder: save_model(family, folder))))


@pytest.fixture(scope="session")
def prefect_api():
    """The URL of one loopback Prefect server."""
    from direct import real_server
    from prefect.settings import PREFECT_API_URL

    with real_server():
        yield PREFECT_API_URL.value()


@pytest.fixture(scope="session")
def real_data():
    named = os.environ.get("FUNNEL_ROUTER_DATA")
    folder = Path(named or _SHARED / "data")
    if not folder.is_dir():
        expected = named or _SHARED.exists()
        (pytest.fail if expected else pytest.skip)(f"no public data sets in {folder}; set FUNNEL_ROUTER_DATA")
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
def trained(run_once, tiny):
    """The workspace of a study on the default recipe, with every representation and both regimes."""
    from studies import served_config

    from flows.config import StudyConfig
    from flows.study import study

    return run_once("trained", lambda folder: study(StudyConfig.parse(served_config(tiny)), str(folder)))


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


def _train(config, folder):
    from studies import write_report

    from flows.config import TrainConfig
    from flows.train import train

    train(TrainConfig.parse(config), str(folder / "bundle"), str(folder / "workspace"))
    write_report(folder / "workspace")


@pytest.fixture(scope="session")
def shared(run_once, tiny):
    """A folder with the `workspace` and the `bundle` of a `train` run with the default recipe."""
    from studies import shared_config

    return run_once("shared", lambda folder: _train(shared_config(tiny), folder))


@pytest.fixture(scope="session")
def base_fallback(run_once, shared, tiny):
    """The same, but its fallback is the base model, which does not have the trunk."""
    from studies import shared_config

    def build(folder):
        shutil.copytree(shared, folder, dirs_exist_ok=True)
        config = shared_config(tiny)
        config["routing"]["fallback"] = "base"
        _train(config, folder)

    return run_once("base_fallback", build)
