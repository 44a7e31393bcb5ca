"""Servers that a test starts on loopback, and stops again."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from s3fs import S3FileSystem

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(check, seconds=240, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def prefect_home(folder):
    """A home with a copy of the `prefect_api` server's database, which takes 10 seconds to create."""
    shared = Path(os.environ["PREFECT_HOME"])
    folder.mkdir()
    shutil.copy(shared / "memo_store.toml", folder)
    with (
        closing(sqlite3.connect(shared / "prefect.db")) as old,
        closing(sqlite3.connect(folder / "prefect.db")) as new,
    ):
        old.backup(new)
    return str(folder)


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [own := psutil.Process(process.pid), *own.children(recursive=True)]
    return []


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(process):
    """With all that it has started, as when a machine goes."""
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)


@contextmanager
def running(command, log, environment=(), **options):
    # If the tests run as a shell's background job, their children would ignore Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=os.environ | dict(environment), stdout=output, stderr=output, **options
        ) as process,
    ):
        try:
            yield process
        finally:
            kill(process)


@contextmanager
def s3_server(folder):
    """Yields the environment that leads to it."""
    port = free_port()
    with running([BIN / "moto_server", "--host", "127.0.0.1", "--port", str(port)], folder / "s3.log"):
        until(lambda: "Running on" in (folder / "s3.log").read_text())
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }


@contextmanager
def minio_server(folder, monkeypatch):
    address, key = f"127.0.0.1:{free_port()}", "test-only"
    settings = {
        "MINIO_ROOT_USER": key,
        "MINIO_ROOT_PASSWORD": key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    ours = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": key}
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    command = ["minio", "server", folder / "objects", "--address", address]
    with running(command, folder / "minio.log", settings | {"HOME": str(folder)}):
        until(lambda: "API:" in (folder / "minio.log").read_text())
        yield
    S3FileSystem.clear_instance_cache()


@contextmanager
def ray_cluster(folder, monkeypatch, gpus=0):
    """Yields the address, and each of two nodes' raylet, whose children are its workers."""
    from ray.cluster_utils import Cluster

    # Even with usage statistics off, a head asks the clouds' metadata servers unless it finds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with TemporaryDirectory() as short:  # for Ray's sockets
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.setenv("RAY_TMPDIR", short)
        cluster = Cluster()
        options = {
            "num_cpus": 1,
            "num_gpus": gpus,
            "object_store_memory": 10**8,
            "node_ip_address": "127.0.0.1",
        }
        try:
            nodes = [
                cluster.add_node(include_dashboard=False, **options),
                cluster.add_node(**options),
            ]
            yield cluster.address, [node.all_processes["raylet"][0].process for node in nodes]
        finally:
            cluster.shutdown()
